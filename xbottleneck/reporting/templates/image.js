// The page of one image.
const CLASSES_SHOWN = 5;
const MOST_ERROR = 0.05;

function showLarge(item, map, about) {
  byId("large").replaceChildren(picture(item, map, map ? about : item.name));
  const hint = item.readings[0]?.map ? " Choose a concept's small map to enlarge it." : "";
  byId("large-caption").textContent = map ? `${about}. Yellow counts most.` : `The image as the model sees it.${hint}`;
  for (const button of document.querySelectorAll(".thumbnail")) button.ariaPressed = "false";
}

function showAnswer(index) {
  const [item, own] = [report.cases[index], changesOf(index)];
  const chances = softmax(logitsOf(item, own.values));
  const named = (values) => [element("bdi", {}, report.classes[argmax(values)]), ` ${percent(values[argmax(values)])}`];
  const isChanged = report.isLive && Object.keys(own.values).length > 0;
  const remark = isChanged ? ["with your changes; by itself, ", ...named(softmax(item.logits))] : ["is the model's own answer"];
  byId("answer").replaceChildren(element("strong", {}, ...named(chances)), " ", element("span", { className: "faint" }, ...remark));
  const leaders = [...chances.keys()].sort((a, b) => chances[b] - chances[a]).slice(0, CLASSES_SHOWN);
  byId("probabilities").replaceChildren(
    ...leaders.map((at) => {
      const value = element("data", { value: chances[at] }, percent(chances[at]));
      return element("li", {}, element("span", {}, report.classes[at]), value, track(0, chances[at]));
    }),
  );
  if (!report.concepts.length) return;
  byId("true-class").value = own.label ?? "";
  updateConcepts(index, argmax(chances));
}

function baselinePanel(item, { name, map, isBlank, error }) {
  const doubt = error > MOST_ERROR && `Unreliable here: its values miss their total by ${percent(error, 0)}.`;
  const remark = isBlank ? "It finds nothing that speaks for the answer." : doubt;
  return element("figure", {}, picture(item, map, `The map of ${name}`), element("figcaption", {}, name, remark && faint(remark)));
}

function showImage(index) {
  const item = report.cases[index];
  byId("image-name").replaceChildren(...wrapping(item.name));
  byId("label").textContent = item.label === null ? "It has no label." : `It is labelled ${item.label}.`;
  const indices = filtered();
  const neighbours = { previous: indices.findLast((at) => at < index), next: indices.find((at) => at > index) };
  for (const [id, other] of Object.entries(neighbours)) {
    if (other === undefined) byId(id).removeAttribute("href");
    else byId(id).href = `#image-${other}`;
  }
  if (report.concepts.length) {
    const editing = (edit) => () => {
      change(index, edit);
      showAnswer(index);
    };
    const select = byId("true-class");
    select.onchange = editing((own) => (select.value === "" ? delete own.label : (own.label = +select.value)));
    byId("reset").onclick = editing((own) => {
      own.values = {};
      delete own.label;
    });
    showConcepts(index);
  }
  showLarge(item);
  showAnswer(index);
  if (item.debate) showRound(item, 0);
  byId("baselines")?.replaceChildren(...item.baselines.map((one) => baselinePanel(item, one)));
}
