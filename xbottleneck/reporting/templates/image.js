// The page of one image.
const CLASSES_SHOWN = 5;
// The class that the reasons are about.
const explained = (logits) => (byId("about") ? +byId("about").value : argmax(logits));

function named(logits) {
  const chances = probabilitiesOf(logits);
  const each = few(answersOf(logits), (at) => element("span", {}, element("bdi", {}, ...wrapping(report.classes[at])), ` ${percent(chances[at])}`));
  return each.length ? each.flatMap((part) => [", ", part]).slice(1) : ["No label"];
}

function showAnswer(index) {
  const [item, own] = [report.cases[index], changesOf(index)];
  const logits = logitsOf(item, own.values);
  const chances = probabilitiesOf(logits);
  const isCorrected = report.isLive && Object.keys(own.values).length > 0;
  const remark = isCorrected ? ["after correction; was ", ...named(item.logits)] : ["is the prediction"];
  byId("answer").replaceChildren(element("strong", {}, ...named(logits)), " ", element("span", { className: "faint" }, ...remark));
  const likeliest = byLogit(logits);
  // The label that the bars are about stays in sight, however unlikely it is.
  const kept = [...new Set([explained(logits), ...likeliest])].slice(0, CLASSES_SHOWN);
  const leaders = likeliest.filter((at) => kept.includes(at));
  byId("probabilities").replaceChildren(
    ...leaders.map((at) => {
      const value = element("data", { value: chances[at] }, percent(chances[at]));
      return element("li", {}, element("span", {}, ...wrapping(report.classes[at])), value, track(0, chances[at]));
    }),
  );
  if (report.manyLabels) updateLabels(index, logits);
  for (const section of sections) section.showAnswer?.(index, logits);
  if (byId("true-class")) byId("true-class").value = own.label ?? "";
  if (byId("reset")) byId("reset").ariaDisabled = String(!isChanged(index));
}

function showImage(index) {
  const item = report.cases[index];
  fill(byId("image-name"), ...wrapping(item.name));
  if (report.manyLabels) showLabels(index);
  else fill(byId("label"), item.label === null ? "This image has no label." : `True class: ${item.label}`);
  const indices = filtered();
  const neighbours = { previous: indices.findLast((at) => at < index), next: indices.find((at) => at > index) };
  for (const [id, other] of Object.entries(neighbours)) {
    if (other === undefined) byId(id).removeAttribute("href");
    else byId(id).href = imageAddress(other);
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
  for (const section of sections) section.showImage?.(item, index);
  fill(byId("large"), picture(item, null, item.name));
  if (byId("pinned-photo")) byId("pinned-photo").src = item.picture;
  showAnswer(index);
}
