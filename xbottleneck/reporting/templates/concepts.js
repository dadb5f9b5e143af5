// One image's concepts. The rows are built once, so that a correction keeps the keyboard's place.
function conceptRow(index, at) {
  const item = report.cases[index];
  const [concept, reading] = [report.concepts[at], item.readings[at]];
  const read = argmax(reading.chances);
  const about = `Where it sees ${concept.name}: ${concept.values[read]}`;
  let thumbnail = element("span");
  if (reading.map) {
    thumbnail = element("button", { type: "button", className: "thumbnail", ariaPressed: "false" }, picture(item, reading.map, about));
    thumbnail.onclick = () => {
      const wasOff = thumbnail.ariaPressed === "false";
      showLarge(item, wasOff && reading.map, about);
      thumbnail.ariaPressed = String(wasOff);
      byId("large").scrollIntoView({ block: "nearest" });
    };
  }
  const select = element(
    "select",
    { id: `concept-${at}` },
    option(`${concept.values[read]} (model, ${percent(reading.chances[read], 0)})`, ""),
    ...concept.values.map(option),
  );
  select.onchange = () => {
    change(index, ({ values }) => (select.value === "" ? delete values[at] : (values[at] = +select.value)));
    showAnswer(index);
  };
  const remarks = [
    concept.accuracy !== null && `Read correctly in ${percent(concept.accuracy, 0)} of images.`,
    reading.truth >= 0 && reading.truth !== read && `Labelled ${concept.values[reading.truth]}.`,
  ];
  const name = element("div", {}, element("label", { htmlFor: select.id }, ...wrapping(concept.name)), faint(remarks.filter(Boolean).join(" "), "span"));
  return element("li", {}, thumbnail, name, select, element("div", { className: "push" }));
}

// The class or label whose logit the bars add to.
const explained = (logits) => (byId("about") ? +byId("about").value : argmax(logits));

function showConcepts(index) {
  const item = report.cases[index];
  const best = explained(item.logits);
  const size = (at) => (report.isLive ? Math.abs(term(item, at)[best]) : 0);
  const order = [...report.concepts.keys()].sort((a, b) => size(b) - size(a));
  byId("concepts").replaceChildren(...order.map((at) => conceptRow(index, at)));
}

function updateConcepts(index, best) {
  const [item, given] = [report.cases[index], changesOf(index).values];
  const pushes = report.concepts.map((_, at) => (report.isLive ? term(item, at, given[at])[best] : 0));
  const reach = 2 * Math.max(1e-9, ...pushes.map(Math.abs));
  pushes.forEach((push, at) => {
    const select = byId(`concept-${at}`);
    select.value = given[at] ?? "";
    select.parentNode.classList.toggle("corrected", at in given);
    const text = `${push < 0 ? "−" : "+"}${Math.abs(push).toFixed(2)}`;
    if (report.isLive) select.nextSibling.replaceChildren(text, track(0.5, 0.5 + push / reach));
  });
  const asked = nextQuestion(item, given);
  const onclick = () => byId(`concept-${asked}`).focus();
  const link = () => element("button", { type: "button", onclick }, report.concepts[asked].name);
  byId("question").replaceChildren(...(asked < 0 ? [] : ["Most worth checking next: ", link()]));
}
