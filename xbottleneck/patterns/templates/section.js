// An audit's patterns, which the reader can rename or mark as irrelevant, for `remove` to read.
const patterns = new Map(report.patterns.map((pattern) => [pattern.id, pattern]));
const marksKey = `marks-${report.audit?.audit}`;
let marks = recalled(marksKey, {});

const titleOf = (id) => (marks[id]?.name ? `#${id} ${marks[id].name}` : patterns.get(id).title);
const patternLink = (id) => element("a", { href: `#pattern-${id}` }, titleOf(id));

function mark(id, changed) {
  marks = recalled(marksKey, marks);
  marks[id] = { name: "", irrelevant: false, ...marks[id], ...changed };
  if (!marks[id].name && !marks[id].irrelevant) delete marks[id];
  remember(marksKey, marks);
  showMarks();
}

// A suspect has two cards, which must stay alike.
function showMarks() {
  for (const card of document.querySelectorAll(".pattern")) {
    const id = +card.dataset.id;
    const [name, irrelevant] = card.querySelectorAll("input");
    fill(card.querySelector("h4"), `${patterns.get(id).className}: ${titleOf(id)}`);
    name.value = marks[id]?.name ?? "";
    card.classList.toggle("corrected", (irrelevant.checked = marks[id]?.irrelevant ?? false));
  }
  const count = Object.keys(marks).length;
  Object.assign(byId("download-marks"), { disabled: !count, textContent: count ? `Download marks (${count})` : "Download marks" });
}

function patternCard({ id, facts, suspect, crops }) {
  const count = report.cases.filter((item) => item.patterns.includes(id)).length;
  const name = element("input", { type: "text", placeholder: "Your name for it", ariaLabel: "Your name for it", onchange: () => mark(id, { name: name.value.trim() }) });
  const irrelevant = element("input", { type: "checkbox", onchange: () => mark(id, { irrelevant: irrelevant.checked }) });
  const images = count && element("a", { href: "#gallery", onclick: () => setFilters({ pattern: id }) }, `${count} of this report's images`);
  const about = element(
    "div",
    {},
    element("h4"),
    ...facts.map((fact) => faint(fact)),
    suspect && element("p", { className: "against" }, `Suspect: ${suspect}.`),
    element("p", { className: "links" }, name, element("label", {}, irrelevant, " Irrelevant"), images),
  );
  const card = element("div", { className: "card pattern", tabIndex: -1 }, about, element("div", { className: "crops" }, ...crops.map((src) => element("img", { src, alt: "A crop of the pattern", loading: "lazy" }))));
  card.dataset.id = id;
  return card;
}

function setUpPatterns() {
  fill(byId("suspects"), ...report.suspects.map((id) => patternCard(patterns.get(id))));
  const names = [...new Set(report.patterns.map(({ className }) => className))].sort();
  const classes = names.map((name) => {
    const own = report.patterns.filter(({ className }) => className === name);
    const heading = element("summary", {}, name, " ", faint(own.map(({ title }) => title).join(", "), "span"));
    return element("details", { open: names.length <= 3 }, heading, ...own.map(patternCard));
  });
  fill(byId("by-class"), ...classes);
  byId("pattern-search").oninput = ({ target }) => {
    for (const one of classes) one.open = !(one.hidden = !matches(one.textContent, target)) && target.value !== "";
  };
  byId("download-marks").onclick = () => {
    const listed = Object.entries(marks).map(([id, own]) => ({ id: +id, ...own }));
    saveFile("patterns.json", JSON.stringify({ ...report.audit, patterns: listed }, null, 1), "application/json");
  };
  showMarks();
}

sections.push({
  setUp: setUpPatterns,
  showImage(item) {
    const has = item.patterns.filter((id) => patterns.has(id)).flatMap((id) => [", ", patternLink(id)]);
    fill(byId("has-patterns"), has.length && "Its patterns: ", ...has.slice(1));
  },
});
