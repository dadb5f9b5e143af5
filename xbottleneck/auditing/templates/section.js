// An audit's findings and patterns. The reader's marks and names are for `remove` and `allow`.
// A pattern is known by its id, and a finding by its cue and its class.
const patterns = new Map(report.patterns.map((pattern) => [pattern.id, pattern]));
const marksKey = `marks-${report.audit.audit}`;
const MARKS = { shortcut: "This is a shortcut", fine: "This is fine" };
let marks = recalled(marksKey, {});

// What the audit was told is fine stays so, until the reader marks it otherwise.
const accepted = Object.fromEntries(report.fine.map((what) => [JSON.stringify(what), { mark: "fine" }]));
const allMarks = () => ({ ...accepted, ...marks });

const entryOf = (what) => allMarks()[JSON.stringify(what)] ?? {};
// A page of version 0.2 left "irrelevant" in the browser.
const markOf = (what) => entryOf(what).mark ?? (entryOf(what).irrelevant ? "shortcut" : null);
const titleOf = (id) => (entryOf(id).name?.trim() ? `#${id} ${entryOf(id).name.trim()}` : patterns.get(id).title);
const naming = (ids, node) => (node.setAttribute("data-names", ids.join(" ")), node);
const patternLink = (id) => naming([id], element("a", { href: `#pattern-${id}` }, patterns.get(id).title));
const cropsOf = (id) => patterns.get(id).crops.map((src) => element("img", { src, alt: "A crop of the pattern" }));

function mark(what, changed) {
  if (byId("unsaved").hidden) marks = recalled(marksKey, {}); // another tab may have added some
  const entry = { name: entryOf(what).name ?? "", mark: markOf(what), ...changed };
  if (entry.name || entry.mark || accepted[JSON.stringify(what)]) marks[JSON.stringify(what)] = entry;
  else delete marks[JSON.stringify(what)];
  remember(marksKey, marks);
  showMarks();
}

// Puts the reader's names into every text that has a pattern's title.
function showNames() {
  for (const node of every("[data-names]")) {
    const ids = node.dataset.names.split(" ").map(Number);
    for (const texts = document.createTreeWalker(node, NodeFilter.SHOW_TEXT); texts.nextNode(); ) {
      const text = texts.currentNode;
      text.written ??= text.data;
      const titles = ids.filter((id) => patterns.has(id)).map((id) => patterns.get(id).title.replace(/[^\w\s]/g, "\\$&"));
      if (titles.length) text.data = asText(text.written.replace(new RegExp(`(${titles.join("|")})(?!\\d)`, "g"), (title) => titleOf(parseInt(title.slice(1)))));
    }
  }
}

function showMarks() {
  for (const holder of every("[data-mark]")) {
    for (const one of holder.children) one.ariaPressed = String(one.value === markOf(JSON.parse(holder.dataset.mark)));
  }
  for (const input of every(".pattern input")) input.value = entryOf(+input.closest(".pattern").dataset.id).name ?? "";
  const count = markedThings().length;
  const [shortcuts, fine] = Object.keys(MARKS).map((kind) => report.shortcuts.filter((one) => markOf(one) === kind).length);
  for (const tally of every(".tally")) fill(tally, `Marked so far: ${shortcuts} as a shortcut, ${fine} as fine.`);
  for (const one of every("[data-if-marked], [data-if-unmarked]")) one.hidden = "ifMarked" in one.dataset === !count;
  Object.assign(byId("download-marks"), { disabled: !count, textContent: count ? `Download marks (${count})` : "Download marks" });
  showNames();
}

const markedThings = () => Object.keys(allMarks()).map((text) => JSON.parse(text)).filter((what) => markOf(what) || entryOf(what).name);

function marksFile() {
  const marked = markedThings();
  const findings = marked.filter(Array.isArray).map((what) => ({ cue: what[0], class: what[1], mark: markOf(what) }));
  const own = marked.filter(Number.isInteger).map((id) => ({ id, name: entryOf(id).name ?? "", mark: markOf(id) }));
  return JSON.stringify({ ...report.audit, findings, patterns: own }, null, 1);
}

function patternCard({ id, className, title, facts, suspect }) {
  const count = report.cases.filter((item) => item.patterns.includes(id)).length;
  const name = element("input", { type: "text", placeholder: "Your name for it", ariaLabel: "Your name for it", oninput: () => mark(id, { name: name.value }) });
  const choice = element("span", { className: "marks" });
  const about = element(
    "div",
    {},
    element("h4", {}, `${className}: `, naming([id], element("span", {}, title))),
    ...facts.map((fact) => faint(fact)),
    suspect && element("p", { className: "against" }, `Suspect: ${suspect}.`),
    element("p", { className: "links" }, choice, name, count && element("a", { href: `#gallery?pattern=${id}` }, `See it in this report's images (${count})`)),
  );
  const card = element("div", { className: "card pattern", tabIndex: -1 }, about, element("div", { className: "crops" }, ...cropsOf(id)));
  card.dataset.id = choice.dataset.mark = id;
  return card;
}

function setUpPatterns() {
  fill(byId("suspects"), ...report.suspects.map((id) => patternCard(patterns.get(id))));
  const byClass = [...grouped(report.patterns, ({ className }) => className)].sort(([a], [b]) => a.localeCompare(b));
  const classes = byClass.map(([name, own]) => {
    const titles = naming(own.map(({ id }) => id), faint(own.map(({ title }) => title).join(", "), "span"));
    return element("details", { open: byClass.length <= 3 }, element("summary", {}, name, " ", titles), ...own.map(patternCard));
  });
  fill(byId("by-class"), ...classes);
  byId("pattern-search").oninput = ({ target }) => {
    for (const one of classes) one.open = !(one.hidden = !matches(one.firstChild.textContent, target)) && target.value !== "";
  };
  const seen = report.patterns.filter(({ id }) => report.cases.some((item) => item.patterns.includes(id)));
  byId("filter-pattern").append(...seen.map(({ id, className, title }) => naming([id], option(`${className}: ${title}`, id))));
  for (const holder of every("[data-crops]")) fill(holder, ...cropsOf(+holder.dataset.crops).slice(0, 4));
  for (const holder of every("[data-mark]")) {
    const what = JSON.parse(holder.dataset.mark);
    const choice = ([value, words]) => Object.assign(button(words, () => mark(what, { mark: markOf(what) === value ? null : value })), { value });
    fill(holder, ...Object.entries(MARKS).map(choice));
  }
  byId("download-marks").onclick = () => saveFile("marks.json", marksFile(), "application/json");
  showMarks();
}

sections.push({
  setUp: setUpPatterns,
  recall() {
    marks = recalled(marksKey, {});
    showMarks();
  },
  tags: (item) => item.patterns.some((id) => markOf(id) === "shortcut" || (report.suspects.includes(id) && !markOf(id))) && tag("suspect pattern", "wrong"),
  showImage(item) {
    const has = item.patterns.filter((id) => patterns.has(id)).flatMap((id) => [", ", patternLink(id)]);
    fill(byId("has-patterns"), has.length && "Patterns in this image: ", ...has.slice(1));
  },
  showAnswer: showNames,
});
