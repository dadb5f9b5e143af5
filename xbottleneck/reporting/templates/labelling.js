// The labelling page: one image at a time, by mouse or by keyboard.
// `cross` is where the keyboard is aiming, as shares of the picture; null if it is not.
let [current, place, cross] = [0, 0, null];
const CENTRE = [0.5, 0.5];
const regions = new Set(); // the places that take several points
const toggleRegion = (at) => update(regions.delete(at) || regions.add(at));
const rowsShown = () => every("#questions li:not([hidden])");
const pointsOf = (at) => changesOf(current).points?.[at];

function edit(how) {
  change(current, how);
  update();
}

const answer = (at, value) => edit(({ values }) => (value === null ? delete values[at] : (values[at] = value)));
const setPoints = (points) => edit((own) => (own.points = JSON.parse(JSON.stringify({ ...own.points, [place]: points }))));
const addPoint = (shares) => setPoints([...((regions.has(place) && pointsOf(place)) || []), shares.map((share, axis) => Math.round(10 * report.cases[current].size[axis] * within(share)) / 10)]);
const within = (share) => Math.max(0, Math.min(share, 1));
const confirmAll = () => edit(({ values }) => report.cases[current].suggested.forEach((value, at) => value >= 0 && (values[at] ??= value)));

function labelRow(at, name) {
  const choose = (value) => () => answer(at, changesOf(current).values[at] === value ? null : value);
  const choices = report.concepts[at].values.map((text, value) => Object.assign(button(plain(text), choose(value)), { tabIndex: -1 }));
  const row = element("li", { id: `concept-${at}`, tabIndex: 0, className: "choices" }, element("span", {}, name), element("span", {}, ...choices));
  row.dataset.at = at;
  return row;
}

function placeRow(name, at) {
  const action = (words, act, kind) => Object.assign(button(words, () => act(choosePlace(at)), kind), { tabIndex: -1 });
  const actions = [action("Not seen", () => setPoints([])), action("Clear", () => setPoints(undefined)), action("Region", () => toggleRegion(at), "region")];
  const words = element("span", {}, name, " ", faint("", "span"));
  return element("li", { tabIndex: 0, className: "choices", onfocus: () => choosePlace(at) }, words, element("span", {}, ...actions));
}

function dots(item, points) {
  return Object.entries(points).flatMap(([at, own]) =>
    own.map(([x, y]) => {
      const dot = element("span", { className: +at === place ? "dot chosen" : "dot" }, element("span", {}, report.places[at]));
      Object.assign(dot.style, { left: percent(x / item.size[0]), top: percent(y / item.size[1]) });
      return dot;
    }),
  );
}

function update() {
  const [item, { values, points = {} }] = [report.cases[current], changesOf(current)];
  report.concepts.forEach((_, at) =>
    byId(`concept-${at}`).querySelectorAll("button").forEach((choice, value) => {
      choice.ariaPressed = String(values[at] === value);
      choice.classList.toggle("suggested", !(at in values) && item.suggested[at] === value);
    }),
  );
  every("#places li").forEach((row, at) => {
    row.ariaCurrent = at === place ? "true" : null;
    fill(row.querySelector(".faint"), at in points && `(${["not seen", "1 point"][points[at].length] ?? `${points[at].length} points`})`);
    row.querySelector(".region").ariaPressed = String(regions.has(at));
  });
  const aim = cross && element("span", { className: "cross", style: `left: ${percent(cross[0])}; top: ${percent(cross[1])}` });
  for (const old of every("#large > span")) old.remove();
  byId("large").append(...[...dots(item, points), aim].filter(Boolean));
  const done = report.cases.filter((_, index) => isChanged(index)).length;
  fill(byId("progress"), `${done} of ${report.cases.length} images labelled`);
  showCommand();
}

const shellWord = (text) => (/^[\w=,.:-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

// `fit` refuses a place that has no point, so the command names only those that have one.
function showCommand() {
  const clicked = [...report.places.keys()].filter((at) => Object.values(changes).some((own) => own.points?.[at]?.length));
  const tied = (at) => every("#ties select").filter(({ value }) => value === String(at)).map(({ name }) => name);
  const options = clicked.flatMap((at) => tied(at).map((group) => `--place ${shellWord(`${report.places[at]}=${group}`)}`));
  fill(byId("command"), ["xbottleneck fit FOLDER --corrections corrections.csv", ...options, "--out model"].join(" "));
  const unused = clicked.filter((at) => !tied(at).length).map((at) => report.places[at]);
  const remedy = report.concepts.length ? "Choose its concepts above" : "Add --place PLACE=CONCEPT to the command";
  fill(byId("unused"), unused.length && `No concept is read at: ${unused.join(", ")}. ${remedy}, or those clicks will not be used.`);
}

function show(index, at = 0) {
  current = Math.max(0, Math.min(index, report.cases.length - 1));
  history.replaceState(null, "", `#${current + 1}`);
  [place, cross] = [at, null];
  const item = report.cases[current];
  fill(byId("large"), element("img", { src: item.picture, alt: item.name, draggable: false }));
  byId("large").style.setProperty("--shape", item.size[0] / item.size[1]);
  fill(byId("image-name"), `${current + 1} of ${report.cases.length}: `, ...wrapping(item.name));
  fill(byId("purpose"), item.isCheck ? "This validation image was drawn at random to check the concepts. It shows no suggestions, which could bias you." : "This image is typical of many training images. The model will train on your labels.");
  if (byId("confirm")) byId("confirm").disabled = item.suggested.every((value) => value < 0);
  update();
  scrollTo(0, 0);
  // A button keeps the focus, so that Enter presses it again.
  if (!document.activeElement.closest("#pinned button")) rowsShown()[at]?.focus({ preventScroll: true });
}

function undoLast() {
  const index = undo() ?? current;
  if (index === current) choosePlace(place);
  else show(index, place);
}

function choosePlace(at) {
  [place, cross] = [at, null];
  update();
}

function aimingKeys(step, next) {
  const aim = (...by) => () => update((cross = cross.map((share, axis) => within(share + step * by[axis]))));
  const put = () => {
    if (cross === CENTRE) return; // it has not been aimed yet
    addPoint(cross);
    choosePlace(place);
    next();
  };
  return { ArrowLeft: aim(-1, 0), ArrowRight: aim(1, 0), ArrowUp: aim(0, -1), ArrowDown: aim(0, 1), Enter: put, Escape: () => choosePlace(place) };
}

function conceptKeys(at, next) {
  const [{ values, yes }, suggested] = [report.concepts[at], report.cases[current].suggested[at]];
  const give = (value) => () => next(answer(at, value));
  // Enter only moves on, so that a second press confirms nothing.
  const keys = { Enter: next, Backspace: () => answer(at, null), ...Object.fromEntries(values.map((_, value) => [value + 1, give(value)])) };
  return { ...keys, ...(yes !== null && { y: give(yes), n: give(1 - yes) }), ...(suggested >= 0 && { s: give(suggested) }) };
}

function onKey(event) {
  if (event.target.matches("input, select") || event.ctrlKey || event.metaKey || event.altKey) return;
  const [row, rows] = [event.target.closest("#questions li"), rowsShown()];
  const move = (by) => rows[row ? rows.indexOf(row) + by : 0]?.focus();
  const next = () => move(1);
  let keys = { ArrowLeft: () => show(current - 1), ArrowRight: () => show(current + 1), ArrowUp: () => move(-1), ArrowDown: next, u: undoLast };
  if (event.shiftKey) keys.A = confirmAll;
  if (cross && row?.closest("#places")) keys = aimingKeys(event.shiftKey ? 0.01 : 0.05, next);
  else if (row?.closest("#places")) Object.assign(keys, { Enter: () => update((cross = CENTRE)), r: () => toggleRegion(place), n: () => next(setPoints([])), Backspace: () => setPoints(undefined) });
  else if (row) Object.assign(keys, conceptKeys(row.dataset.at, next));
  if (!Object.hasOwn(keys, event.key)) return;
  event.preventDefault();
  // A key that is held down may move, but answers only once.
  if (!event.repeat || event.key.startsWith("Arrow")) keys[event.key]();
}

if (report.concepts.length) {
  const narrow = groupConcepts(byId("concept-groups"), byId("concept-search"), labelRow, true);
  byId("concept-search").oninput = () => narrow();
  byId("confirm").onclick = confirmAll;
}
if (report.places.length) {
  fill(byId("places"), ...report.places.map(placeRow));
  byId("large").classList.add("clickable");
  byId("large").onclick = ({ clientX, clientY, detail }) => {
    const box = byId("large").getBoundingClientRect();
    cross = null;
    if (detail < 2) addPoint([(clientX - box.left) / box.width, (clientY - box.top) / box.height]); // a double click is one point
  };
}
byId("previous").onclick = () => show(current - 1);
byId("next").onclick = () => show(current + 1);
byId("undo").onclick = undoLast;
addEventListener("change", showCommand);
addEventListener("keydown", onKey);
addEventListener("storage", () => update(recall()));
recall();
show(/^#\d+$/.test(location.hash) ? location.hash.slice(1) - 1 : report.cases.findIndex((_, index) => !isChanged(index)));
