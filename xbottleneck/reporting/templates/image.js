// The page of one image.
const CLASSES_SHOWN = 5;
const MOST_ERROR = 0.05;

function showLarge(item, map, about) {
  byId("large").replaceChildren(picture(item, map, map ? about : item.name));
  const hint = item.readings[0]?.map ? " Choose a concept's small map to enlarge it." : "";
  byId("large-caption").textContent = map ? `${about}. Yellow counts most.` : `The image as the model sees it.${hint}`;
  for (const button of document.querySelectorAll(".thumbnail")) button.ariaPressed = "false";
}

function named(logits) {
  const chances = probabilitiesOf(logits);
  const each = few(answersOf(logits), (at) => element("span", {}, element("bdi", {}, report.classes[at]), ` ${percent(chances[at])}`));
  return each.length ? each.flatMap((part) => [", ", part]).slice(1) : ["No label"];
}

function showAnswer(index) {
  const [item, own] = [report.cases[index], changesOf(index)];
  const logits = logitsOf(item, own.values);
  const chances = probabilitiesOf(logits);
  const isChanged = report.isLive && Object.keys(own.values).length > 0;
  const remark = isChanged ? ["with your changes; by itself, ", ...named(item.logits)] : ["is the model's own answer"];
  byId("answer").replaceChildren(element("strong", {}, ...named(logits)), " ", element("span", { className: "faint" }, ...remark));
  const likeliest = byLogit(logits);
  // The label that the bars are about stays in sight, however unlikely it is.
  const kept = [...new Set([explained(logits), ...likeliest])].slice(0, CLASSES_SHOWN);
  const leaders = likeliest.filter((at) => kept.includes(at));
  byId("probabilities").replaceChildren(
    ...leaders.map((at) => {
      const value = element("data", { value: chances[at] }, percent(chances[at]));
      return element("li", {}, element("span", {}, report.classes[at]), value, track(0, chances[at]));
    }),
  );
  if (report.manyLabels) updateLabels(index, logits);
  if (report.concepts.length) updateConcepts(index, explained(logits));
  if (byId("true-class")) byId("true-class").value = own.label ?? "";
  if (byId("reset")) byId("reset").ariaDisabled = String(!(index in changes));
}

function baselinePanel(item, { name, map, isBlank, error }) {
  const doubt = error > MOST_ERROR && `Unreliable here: its values miss their total by ${percent(error, 0)}.`;
  const remark = isBlank ? "It finds nothing that speaks for the answer." : doubt;
  return element("figure", {}, picture(item, map, `The map of ${name}`), element("figcaption", {}, name, remark && faint(remark)));
}

function showImage(index) {
  const item = report.cases[index];
  byId("image-name").replaceChildren(...wrapping(item.name));
  if (report.manyLabels) showLabels(index);
  else byId("label").textContent = item.label === null ? "It has no label." : `It is labelled ${item.label}.`;
  const indices = filtered();
  const neighbours = { previous: indices.findLast((at) => at < index), next: indices.find((at) => at > index) };
  for (const [id, other] of Object.entries(neighbours)) {
    if (other === undefined) byId(id).removeAttribute("href");
    else byId(id).href = `#image-${other}`;
  }
  const editing = (edit) => () => {
    change(index, edit);
    showAnswer(index);
  };
  const [select, reset] = [byId("true-class"), byId("reset")];
  if (select) select.onchange = editing((own) => (select.value === "" ? delete own.label : (own.label = +select.value)));
  if (reset) {
    reset.onclick = editing((own) => {
      own.values = {};
      delete own.label;
      delete own.labels;
    });
  }
  if (report.concepts.length) showConcepts(index);
  showLarge(item);
  showAnswer(index);
  byId("mapped")?.replaceChildren(report.classes[argmax(item.logits)]);
  if (item.debate) showRound(item, 0);
  byId("baselines")?.replaceChildren(...item.baselines.map((one) => baselinePanel(item, one)));
}
