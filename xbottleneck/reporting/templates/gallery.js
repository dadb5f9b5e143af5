// The grid of images, and its filters.
// Each method's script adds itself, with any of setUp, recall, tags, showImage and showAnswer.
const sections = [];
const isUncertain = (item) => (report.manyLabels ? probabilitiesOf(item.logits).some((chance) => Math.max(chance, 1 - chance) < SURE) : Math.max(...softmax(item.logits)) < SURE);
const labelled = (item) => (report.manyLabels ? [...item.labels.keys()].filter((at) => item.labels[at] === 1) : [item.labelIndex]);
const classesOf = (item) => [...answersOf(item.logits), ...labelled(item)];

function mistakes(item) {
  if (report.manyLabels) return wrongLabels(item).map((at) => `${item.labels[at] ? "missed:" : "false positive:"} ${report.classes[at]}`);
  return item.labelIndex !== null && item.labelIndex !== argmax(item.logits) ? [`true class: ${item.label}`] : [];
}

const FILTERS = {
  mistakes: (item) => mistakes(item).length,
  uncertain: isUncertain,
  contested: (item) => item.debate.isContested,
  corrected: (item, index) => isChanged(index),
};

// The indices of the images that pass. A class matches by the model's answer or by the label.
function filtered() {
  const wanted = byId("filter-class").value;
  const pattern = byId("filter-pattern")?.value ?? "";
  const tests = Object.keys(FILTERS).filter((name) => byId(`filter-${name}`)?.checked);
  const passes = (item, index) =>
    (wanted === "" || classesOf(item).includes(+wanted)) &&
    (pattern === "" || item.patterns.includes(+pattern)) &&
    tests.every((name) => FILTERS[name](item, index));
  return report.cases.flatMap((item, index) => (passes(item, index) ? [index] : []));
}

// An image's address keeps the filters, so that Next follows them after a reload too.
const imageAddress = (index) => `#image-${index}${/\?.*/.exec(location.hash) ?? ""}`;

function tile(index) {
  const item = report.cases[index];
  const chances = probabilitiesOf(item.logits);
  const tags = element(
    "p",
    {},
    ...few(mistakes(item), (text) => tag(text, "wrong")),
    ...sections.map((section) => section.tags?.(item)),
    isChanged(index) && tag("corrected", "yours"),
  );
  const answers = few(answersOf(item.logits), (at) => element("p", {}, element("bdi", {}, ...wrapping(report.classes[at])), " ", faint(percent(chances[at], 0), "span")));
  const image = element("img", { src: item.picture, alt: item.name });
  return element("li", {}, element("a", { id: `tile-${index}`, href: imageAddress(index) }, image, ...answers, !answers.length && element("p", {}, "No label"), tags));
}

function showGallery() {
  const indices = filtered();
  byId("tiles").replaceChildren(...indices.map(tile));
  byId("clear-filters").hidden = !location.hash.includes("?");
  byId("shown").textContent = `Showing ${indices.length} of ${report.cases.length} images.`;
}

function setUpGallery() {
  const present = new Set(report.cases.flatMap(classesOf));
  byId("filter-class").append(...report.classes.flatMap((name, at) => (present.has(at) ? [option(name, at)] : [])));
  byId("filters").onchange = () => {
    const chosen = filterControls().map((one) => [one.id.slice(7), one.type === "checkbox" ? +one.checked || "" : one.value]);
    const query = new URLSearchParams(chosen.filter(([, value]) => value !== ""));
    history.replaceState(null, "", `#gallery?${query}`.replace(/\?$/, ""));
    showGallery();
  };
}

const filterControls = () => [...byId("filters").elements];

// The address holds the filters, so that each link has its own view.
function setFilters(query) {
  for (const control of filterControls()) {
    const value = new URLSearchParams(query).get(control.id.slice(7));
    if (control.type === "checkbox") control.checked = Boolean(value);
    else control.value = [...control.options].some((one) => one.value === value) ? value : "";
  }
}
