// One image's concepts. The rows are built once, so that a correction keeps the keyboard's place.
const REASONS_SHOWN = 5;
const UNPLACED = " This concept is read from the whole subject and its surroundings, not only from the part that it names.";
let narrowConcepts = null;

const isUnsure = (item, at) => Math.max(...item.chances[at]) < SURE;
const isUnlikeLabel = (item, at) => item.truth[at] >= 0 && item.truth[at] !== argmax(item.chances[at]);

function aboutConcept({ place, reliability, follows, isModelLabelled }) {
  const trust = isModelLabelled ? `It is ${reliability}.` : reliability && `Correct on ${reliability}.`;
  return [place && `Read at the ${place}.`, trust, follows && `Warning: it ${follows}.`].filter(Boolean).join(" ");
}

// A value that the model read or inferred, in words.
function shownValue(item, { at, value, chance, isInferred }) {
  const { values, place } = report.concepts[at];
  const doubt = isInferred ? ", inferred" : item.unseen.includes(at) ? `, ${place} not seen` : chance < SURE ? ", unsure" : "";
  return `${plain(values[value])} (${percent(chance, 0)}${doubt})`;
}

const hasMap = (item, at) => item.maps && !item.unseen.includes(at);

function mapOf(item, at, value) {
  const { name, place, values } = report.concepts[at];
  const about = place ? `Where the model finds the ${place}` : `Evidence for ${plain(name)}: ${plain(values[value])}`;
  return [picture(item, conceptMap(item, at, value), about), faint(`${about}. Yellow counts most.${place ? "" : UNPLACED}`, "figcaption")];
}

// Draws a concept's thumbnail, and its large map if that is open. Both are of its present value.
function drawMaps(item, at, isOpen = null) {
  const row = byId(`concept-${at}`).parentNode;
  if (!hasMap(item, at)) return;
  const [small, value] = [row.firstChild, +row.dataset.value];
  small.ariaExpanded = String(isOpen ?? small.ariaExpanded === "true");
  fill(small, mapOf(item, at, value)[0]);
  row.querySelector("figure")?.remove();
  if (small.ariaExpanded === "true") row.append(element("figure", {}, ...mapOf(item, at, value)));
}

function thumbnail(item, at) {
  if (!hasMap(item, at)) return element("span");
  const small = element("button", { type: "button", className: "thumbnail", ariaExpanded: "false" });
  small.onclick = () => drawMaps(item, at, small.ariaExpanded !== "true");
  return small;
}

function conceptRow(index, at, name) {
  const [item, concept] = [report.cases[index], report.concepts[at]];
  const select = element("select", { id: `concept-${at}` }, option("", ""), ...concept.values.map((value, own) => option(plain(value), own)));
  select.onchange = () => {
    change(index, ({ values }) => (select.value === "" ? delete values[at] : (values[at] = +select.value)));
    showAnswer(index);
  };
  const labelled = isUnlikeLabel(item, at) ? ` True value: ${plain(concept.values[item.truth[at]])}.` : "";
  const whole = hasMap(item, at) && !concept.place ? "The model reads this from the whole subject. " : "";
  const about = element("div", {}, element("label", { htmlFor: select.id }, name), concept.weak && tag(concept.f1 === null ? "weak" : `weak: macro-F1 ${percent(concept.f1, 0)}`, "wrong"), faint(whole + aboutConcept(concept) + labelled, "span"));
  return element("li", { className: "concept" }, thumbnail(item, at), about, select, element("div"));
}

function showConcepts(index) {
  const [item, filter, search] = [report.cases[index], byId("concept-filter"), byId("concept-search")];
  const narrow = groupConcepts(byId("concept-groups"), search, (at, name) => conceptRow(index, at, name));
  const tests = { weak: (at) => report.concepts[at].weak, unsure: (at) => isUnsure(item, at), wrong: (at) => isUnlikeLabel(item, at), corrected: (at) => at in changesOf(index).values };
  narrowConcepts = search.oninput = filter.onchange = () => narrow(tests[filter.value] ?? null);
  narrowConcepts();
}

// It goes to the concept's row, and opens its map if an image is given.
function conceptLink(at, item = null) {
  const go = () => {
    const select = byId(`concept-${at}`);
    if (select.parentNode.hidden) {
      byId("concept-search").value = byId("concept-filter").value = "";
      narrowConcepts();
    }
    select.closest("details")?.setAttribute("open", "");
    if (item) drawMaps(item, at, true);
    select.parentNode.scrollIntoView();
    select.focus({ preventScroll: true });
  };
  return button(plain(report.concepts[at].name), go, "link");
}

// The margin that the reasons are about, and the name of what it is over.
function contrastOf(logits) {
  const best = explained(logits);
  if (report.manyLabels) {
    const isPresent = logits[best] > 0;
    return [(own) => (isPresent ? own[best] : -own[best]), isPresent ? "its absence" : "its presence"];
  }
  const rival = byLogit(logits)[1];
  return [(own) => own[best] - own[rival], report.classes[rival]];
}

function updateConcepts(index, logits) {
  const [item, given] = [report.cases[index], changesOf(index).values];
  const [marginOf, rival] = contrastOf(logits);
  const reasons = reasonsOf(item, given, marginOf);
  const reach = Math.max(...reasons.map(({ effect }) => Math.abs(effect)));
  for (const reason of reasons) {
    const { at, value, effect, isGiven, isInferred } = reason;
    const select = byId(`concept-${at}`);
    const [row, own] = [select.parentNode, argmax(item.chances[at])];
    fill(select.firstChild, `model: ${shownValue(item, isGiven ? { at, value: own, chance: item.chances[at][own] } : reason)}`);
    select.value = given[at] ?? "";
    row.classList.toggle("corrected", isGiven);
    row.classList.toggle("inferred", Boolean(isInferred));
    if (report.isLive) select.nextSibling.replaceWith(pushBar(effect, reach));
    if (row.dataset.value !== String(value)) {
      row.dataset.value = value;
      drawMaps(item, at);
    }
  }
  for (const group of document.querySelectorAll("#concept-groups details")) {
    const members = [...group.querySelectorAll("select")].map(({ id }) => +id.split("-")[1]);
    const present = members.filter((at) => reasons[at].value === report.concepts[at].yes);
    fill(group.querySelector("summary span"), present.map((at) => shortName(report.concepts[at])).join(", "));
  }
  const line = (reason) => {
    const { at, value, other, effect, isGiven } = reason;
    const { values, weak } = report.concepts[at];
    const words = (isGiven ? `${plain(values[value])} (you)` : shownValue(item, reason)) + (values.length > 2 ? `, not ${plain(values[other])}` : "");
    return element("li", {}, element("span", {}, conceptLink(at, item), ` = ${words} `, weak && tag("weak", "wrong")), pushBar(effect, reach));
  };
  fill(byId("reasons"), ...[...reasons].sort((a, b) => b.effect - a.effect).slice(0, REASONS_SHOWN).map(line));
  fill(byId("margin"), "The prediction leads ", element("bdi", {}, rival), ` by ${marginOf(logits).toFixed(2)} in log-odds.`);
  const made = Object.entries(given).flatMap(([at, value]) => ["; ", conceptLink(at), ` is ${plain(report.concepts[at].values[value])}`]);
  fill(byId("changes"), made.length && "Your corrections: ", ...made.slice(1));
  const asked = nextQuestion(item, given);
  fill(byId("question"), ...(asked < 0 ? ["No single concept would change the prediction much."] : ["Check next: ", conceptLink(asked)]));
}

function setUpConcepts() {
  const row = (at, name) => {
    const concept = report.concepts[at];
    const score = concept.f1 === null ? tag("unscored") : tag(`macro-F1 ${percent(concept.f1, 0)}`);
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
    fill(byId("original"), item.original && `Your classifier disagrees here: it predicts ${item.original}. The concepts below do not explain that prediction.`);
  },
  showAnswer: (index, logits) => updateConcepts(index, logits),
});
