// Many labels for each image. `item.labels` has 1 for present, 0 for absent and -1 for unknown.
const STATES = ["absent", "present"];
const byLogit = (logits) => [...logits.keys()].sort((a, b) => logits[b] - logits[a]);
// The indices of what the model answers: its class, or the labels that it finds, likeliest first.
const answersOf = (logits) => (report.manyLabels ? byLogit(logits).filter((at) => logits[at] > 0) : [argmax(logits)]);
const wrongLabels = (item) => [...item.labels.keys()].filter((at) => item.labels[at] >= 0 && item.labels[at] !== +(item.logits[at] > 0));

function labelRow(index, at) {
  const item = report.cases[index];
  const given = item.labels[at] < 0 ? "not labelled" : `labelled ${STATES[item.labels[at]]}`;
  const select = element("select", { id: `label-${at}` }, option(`(${given})`, ""), ...STATES.map(option));
  select.onchange = () => {
    change(index, (own) => {
      own.labels ??= {};
      if (select.value === "") delete own.labels[at];
      else own.labels[at] = +select.value;
      if (!Object.keys(own.labels).length) delete own.labels;
    });
    showAnswer(index);
  };
  const name = element("label", { htmlFor: select.id }, ...wrapping(report.classes[at]));
  return element("li", {}, element("div", {}, name, element("p", { className: "faint" })), select);
}

// The rows are built once, with the model's mistakes first, so that a correction keeps its place.
function showLabels(index) {
  const item = report.cases[index];
  const order = [...new Set([...wrongLabels(item), ...byLogit(item.logits)])];
  byId("labels").replaceChildren(...order.map((at) => labelRow(index, at)));
  const about = byId("about");
  if (!about) return;
  about.value = argmax(item.logits);
  about.onchange = () => {
    showConcepts(index);
    showAnswer(index);
  };
}

function updateLabels(index, logits) {
  const [item, given] = [report.cases[index], changesOf(index).labels ?? {}];
  probabilitiesOf(logits).forEach((chance, at) => {
    const [select, said, truth] = [byId(`label-${at}`), +(logits[at] > 0), given[at] ?? item.labels[at]];
    select.value = given[at] ?? "";
    select.parentNode.classList.toggle("corrected", at in given);
    const disagrees = truth >= 0 && truth !== said && element("span", { className: "tag wrong" }, "wrong");
    const parts = [`Predicted ${STATES[said]} (`, element("data", { value: chance }, percent(chance)), " probability of being present) ", disagrees];
    select.parentNode.querySelector("p").replaceChildren(...parts.filter(Boolean));
  });
}
