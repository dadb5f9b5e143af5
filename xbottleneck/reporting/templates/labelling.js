// The labelling page: one image at a time, by mouse or by keyboard.
let [current, place] = [0, 0];
const rowsShown = () => [...document.querySelectorAll("#concept-groups li:not([hidden])")];

function edit(how) {
  change(current, how);
  update();
}

const answer = (at, value) => edit(({ values }) => (value === null ? delete values[at] : (values[at] = value)));
const setPoints = (points) => edit((own) => (own.points = JSON.parse(JSON.stringify({ ...own.points, [place]: points }))));
const confirmAll = () => edit(({ values }) => report.cases[current].suggested.forEach((value, at) => value >= 0 && (values[at] ??= value)));

function labelRow(at, name) {
  const choose = (value) => () => answer(at, changesOf(current).values[at] === value ? null : value);
  const choices = report.concepts[at].values.map((text, value) => Object.assign(button(plain(text), choose(value)), { tabIndex: -1 }));
  const row = element("li", { id: `concept-${at}`, tabIndex: 0, className: "choices" }, element("span", {}, name), element("span", {}, ...choices));
  row.dataset.at = at;
  return row;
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
  byId("places")?.querySelectorAll("button").forEach((choice, at) => {
    choice.ariaPressed = String(at === place);
    fill(choice, report.places[at], at in points && ` (${points[at].length || "not seen"})`);
  });
  fill(byId("large"), element("img", { src: item.picture, alt: item.name, draggable: false }), ...dots(item, points));
  const done = report.cases.filter((_, index) => isChanged(index)).length;
  fill(byId("progress"), `${done} of ${report.cases.length} images have answers`);
}

function show(index) {
  current = Math.max(0, Math.min(index, report.cases.length - 1));
  history.replaceState(null, "", `#${current + 1}`);
  const item = report.cases[current];
  fill(byId("image-name"), `${current + 1} of ${report.cases.length}: `, ...wrapping(item.name));
  fill(byId("purpose"), item.isCheck ? "This one was drawn at random, to check the concepts with. It has no suggestions, which would sway you." : "This one is typical of many training images, and will teach the model.");
  if (byId("confirm")) byId("confirm").disabled = item.suggested.every((value) => value < 0);
  update();
  rowsShown()[0]?.focus();
}

function choosePlace(at) {
  place = at % report.places.length;
  update();
}

function onKey(event) {
  if (event.target.type === "search" || event.ctrlKey || event.metaKey || event.altKey) return;
  const [row, rows] = [event.target.closest("#concept-groups li"), rowsShown()];
  const [at, concept] = [row?.dataset.at, report.concepts[row?.dataset.at]];
  const move = (by) => rows[row ? rows.indexOf(row) + by : 0]?.focus();
  const give = (value) => () => {
    if (value !== null && value in concept.values) answer(at, value);
    move(1);
  };
  const keys = {
    ArrowLeft: () => show(current - 1),
    ArrowRight: () => show(current + 1),
    ArrowUp: () => move(-1),
    ArrowDown: () => move(1),
    a: confirmAll,
    u: () => show(undo() ?? current),
    p: () => report.places.length && choosePlace(place + 1),
  };
  if (row) {
    concept.values.forEach((_, value) => (keys[value + 1] = give(value)));
    if (concept.yes !== null) Object.assign(keys, { y: give(concept.yes), n: give(1 - concept.yes) });
    keys.Enter = give(changesOf(current).values[at] ?? report.cases[current].suggested[at]);
  }
  if (!Object.hasOwn(keys, event.key)) return;
  event.preventDefault();
  keys[event.key]();
}

if (report.concepts.length) {
  const narrow = groupConcepts(byId("concept-groups"), byId("concept-search"), labelRow, true);
  byId("concept-search").oninput = () => narrow();
  byId("confirm").onclick = confirmAll;
}
if (report.places.length) {
  fill(byId("places"), ...report.places.map((name, at) => button(name, () => choosePlace(at))));
  byId("not-seen").onclick = () => setPoints([]);
  byId("clear").onclick = () => setPoints(undefined);
  byId("large").classList.add("clickable");
  byId("large").onclick = ({ clientX, clientY }) => {
    const [box, size] = [byId("large").getBoundingClientRect(), report.cases[current].size];
    const shares = [(clientX - box.left) / box.width, (clientY - box.top) / box.height];
    const point = shares.map((share, axis) => Math.round(10 * size[axis] * Math.max(0, Math.min(share, 1))) / 10);
    setPoints([...(changesOf(current).points?.[place] ?? []), point]);
  };
}
byId("previous").onclick = () => show(current - 1);
byId("next").onclick = () => show(current + 1);
byId("undo").onclick = () => show(undo() ?? current);
addEventListener("keydown", onKey);
recall();
show((+location.hash.slice(1) || 1) - 1);
