// One image's concepts. The rows are built once, so that a correction keeps the keyboard's place.
const REASONS_SHOWN = 5;
let narrowConcepts = null;

const isUnsure = (item, at) => Math.max(...item.chances[at]) < SURE;
const isUnlikeLabel = (item, at) => item.truth[at] >= 0 && item.truth[at] !== argmax(item.chances[at]);

function aboutConcept({ place, reliability, follows, isModelLabelled }) {
  const trust = isModelLabelled ? `It is ${reliability}.` : reliability && `Read rightly in ${reliability}.`;
  return [place && `Read at the ${place}.`, trust, follows && `Beware: it ${follows}.`].filter(Boolean).join(" ");
}

// A value, in words.
function shownValue(item, at, value) {
  const [{ values, place }, chances] = [report.concepts[at], item.chances[at]];
  if (value < 0) return "no one value";
  if (value !== argmax(chances)) return `the ${percent(chances[value], 0)} chance of ${plain(values[value])}`;
  const doubt = item.unseen.includes(at) ? `, ${place} not seen` : isUnsure(item, at) ? ", unsure" : "";
  return `${plain(values[value])} (${percent(chances[value], 0)}${doubt})`;
}

const hasMap = (item, at) => item.maps && !item.unseen.includes(at);

function mapOf(item, at, value) {
  const { name, place, values } = report.concepts[at];
  const about = place ? `Where it finds the ${place}` : `The model's own evidence for ${plain(name)}: ${plain(values[value])}`;
  return [picture(item, conceptMap(item, at, value), about), faint(`${about}. Yellow counts most.`, "figcaption")];
}

// Shows the large map of a value in its concept's row, or with -1 none.
function enlarge(item, at, value) {
  const row = byId(`concept-${at}`).parentNode;
  row.querySelector("figure")?.remove();
  if (!hasMap(item, at)) return;
  row.firstChild.ariaExpanded = String(value >= 0);
  if (value >= 0) row.append(element("figure", {}, ...mapOf(item, at, value)));
}

function thumbnail(item, at) {
  if (!hasMap(item, at)) return element("span");
  const value = argmax(item.chances[at]);
  const small = element("button", { type: "button", className: "thumbnail", ariaExpanded: "false" }, mapOf(item, at, value)[0]);
  small.onclick = () => enlarge(item, at, small.ariaExpanded === "true" ? -1 : value);
  return small;
}

function conceptRow(index, at, name) {
  const [item, concept] = [report.cases[index], report.concepts[at]];
  const select = element("select", { id: `concept-${at}` }, option(`model: ${shownValue(item, at, argmax(item.chances[at]))}`, ""), ...concept.values.map((value, own) => option(plain(value), own)));
  select.onchange = () => {
    change(index, ({ values }) => (select.value === "" ? delete values[at] : (values[at] = +select.value)));
    showAnswer(index);
  };
  const labelled = isUnlikeLabel(item, at) ? ` Labelled ${plain(concept.values[item.truth[at]])}.` : "";
  const about = element("div", {}, element("label", { htmlFor: select.id }, name), concept.weak && tag(concept.f1 === null ? "weak" : `weak: balanced score ${percent(concept.f1, 0)}`, "wrong"), faint(aboutConcept(concept) + labelled, "span"));
  return element("li", { className: "concept" }, thumbnail(item, at), about, select, element("div"));
}

function showConcepts(index) {
  const [item, filter, search] = [report.cases[index], byId("concept-filter"), byId("concept-search")];
  const narrow = groupConcepts(byId("concept-groups"), search, (at, name) => conceptRow(index, at, name));
  const tests = { weak: (at) => report.concepts[at].weak, unsure: (at) => isUnsure(item, at), wrong: (at) => isUnlikeLabel(item, at), corrected: (at) => at in changesOf(index).values };
  narrowConcepts = search.oninput = filter.onchange = () => narrow(tests[filter.value] ?? null);
  narrowConcepts();
}

// It goes to the concept's row, and opens the map of a value if one is given.
function conceptLink(at, item = null, value = -1) {
  const go = () => {
    const select = byId(`concept-${at}`);
    if (select.parentNode.hidden) {
      byId("concept-search").value = byId("concept-filter").value = "";
      narrowConcepts();
    }
    select.closest("details")?.setAttribute("open", "");
    if (item) enlarge(item, at, value);
    select.parentNode.scrollIntoView({ block: "center" });
    select.focus();
  };
  return button(plain(report.concepts[at].name), go, "link");
}

function updateConcepts(index, best) {
  const [item, given] = [report.cases[index], changesOf(index).values];
  const pushes = report.concepts.map((_, at) => (report.isLive ? term(item, at, given[at])[best] : 0));
  const reach = Math.max(...pushes.map(Math.abs));
  pushes.forEach((push, at) => {
    const select = byId(`concept-${at}`);
    select.value = given[at] ?? "";
    select.parentNode.classList.toggle("corrected", at in given);
    if (report.isLive) select.nextSibling.replaceWith(pushBar(push, reach));
  });
  for (const group of document.querySelectorAll("#concept-groups details")) {
    const members = [...group.querySelectorAll("select")].map(({ id }) => +id.split("-")[1]);
    const present = members.filter((at) => (given[at] ?? argmax(item.chances[at])) === report.concepts[at].yes);
    fill(group.querySelector("summary span"), present.map((at) => shortName(report.concepts[at])).join(", "));
  }
  const strongest = [...pushes.keys()].sort((a, b) => Math.abs(pushes[b]) - Math.abs(pushes[a])).slice(0, REASONS_SHOWN);
  const reason = (at) => {
    const value = given[at] ?? pushingValue(item, at, best);
    const words = at in given ? `${plain(report.concepts[at].values[value])} (you)` : shownValue(item, at, value);
    return element("li", {}, element("span", {}, conceptLink(at, item, value), ` ${words}`), pushBar(pushes[at], reach));
  };
  fill(byId("reasons"), ...strongest.map(reason));
  const made = Object.entries(given).flatMap(([at, value]) => ["; ", conceptLink(at), ` is ${plain(report.concepts[at].values[value])}`]);
  fill(byId("changes"), made.length && "Your changes: ", ...made.slice(1));
  const asked = nextQuestion(item, given);
  fill(byId("question"), ...(asked < 0 ? ["No one concept would change the answer much."] : ["Most worth checking next: ", conceptLink(asked)]));
}

function setUpConcepts() {
  const row = (at, name) => {
    const concept = report.concepts[at];
    const score = concept.f1 === null ? tag("unscored") : tag(`balanced score ${percent(concept.f1, 0)}`);
    return element("li", {}, element("strong", {}, name), " ", faint(`${aboutConcept(concept)} `, "span"), score, concept.weak && tag("weak", "wrong"));
  };
  const narrow = groupConcepts(byId("all-concepts"), byId("overview-search"), row, true);
  const show = () => {
    const kind = /^#concepts\?(weak|unscored)$/.exec(location.hash)?.[1];
    for (const link of every("#concepts-page .links a")) link.ariaCurrent = link.hash === location.hash ? "true" : null;
    narrow(kind ? (at) => report.concepts[at][kind] : null);
  };
  byId("overview-search").oninput = show;
  addEventListener("hashchange", () => show((byId("overview-search").value = "")));
  show();
}

sections.push({
  setUp: setUpConcepts,
  showImage(item, index) {
    showConcepts(index);
    byId("original").hidden = !item.original;
    fill(byId("original"), item.original && `Your classifier disagrees here: it says ${item.original}. The concepts below are not its reasons.`);
  },
  showAnswer: (index, logits) => updateConcepts(index, explained(logits)),
});
