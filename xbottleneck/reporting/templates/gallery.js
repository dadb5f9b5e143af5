// The grid of images, and its filters.
const SURE_ENOUGH = 0.6;
const unsure = (item) => item.readings.filter(({ chances }) => Math.max(...chances) < SURE_ENOUGH);
const labelled = (item) => (report.manyLabels ? [...item.labels.keys()].filter((at) => item.labels[at] === 1) : [item.labelIndex]);
const classesOf = (item) => [...answersOf(item.logits), ...labelled(item)];

function mistakes(item) {
  if (report.manyLabels) return wrongLabels(item).map((at) => `${item.labels[at] ? "missed" : "wrongly"} ${report.classes[at]}`);
  return item.labelIndex !== null && item.labelIndex !== argmax(item.logits) ? [`labelled ${item.label}`] : [];
}

const FILTERS = {
  mistakes: (item) => mistakes(item).length,
  uncertain: (item) => unsure(item).length,
  contested: (item) => item.debate.isContested,
  corrected: (item, index) => index in changes,
};

// The indices of the images that pass. A class matches by the model's answer or by the label.
function filtered() {
  const wanted = byId("filter-class").value;
  const tests = Object.keys(FILTERS).filter((name) => byId(`filter-${name}`)?.checked);
  const passes = (item, index) =>
    (wanted === "" || classesOf(item).includes(+wanted)) &&
    tests.every((name) => FILTERS[name](item, index));
  return report.cases.flatMap((item, index) => (passes(item, index) ? [index] : []));
}

function tile(index) {
  const item = report.cases[index];
  const chances = probabilitiesOf(item.logits);
  const tag = (text, kind = "") => element("span", { className: `tag ${kind}` }, text);
  const tags = element(
    "p",
    {},
    ...few(mistakes(item), (text) => tag(text, "wrong")),
    unsure(item).length && tag(`${unsure(item).length} uncertain`),
    item.debate?.isContested && tag("contested"),
    index in changes && tag("corrected", "yours"),
  );
  const answers = few(answersOf(item.logits), (at) => element("p", {}, element("bdi", {}, report.classes[at]), " ", faint(percent(chances[at], 0), "span")));
  const image = element("img", { src: item.picture, alt: item.name });
  return element("li", {}, element("a", { href: `#image-${index}` }, image, ...answers, !answers.length && element("p", {}, "No label"), tags));
}

function showGallery() {
  const indices = filtered();
  byId("tiles").replaceChildren(...indices.map(tile));
  byId("shown").textContent = `${indices.length} of ${report.cases.length} images, each with the model's own answer.`;
}

function setUpGallery() {
  const present = new Set(report.cases.flatMap(classesOf));
  byId("filter-class").append(...report.classes.flatMap((name, at) => (present.has(at) ? [option(name, at)] : [])));
  byId("filters").onchange = showGallery;
}
