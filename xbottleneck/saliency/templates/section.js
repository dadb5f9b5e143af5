// The heat maps of one image.
function baselinePanel(item, { name, map, isBlank, error }) {
  const doubt = error > 0 && `Unreliable here: its attributions miss their expected sum by ${percent(error, 0)}.`;
  const remark = isBlank ? "This method finds no evidence for the prediction." : doubt;
  return element("figure", {}, picture(item, map, `The map of ${name}`), element("figcaption", {}, name, remark && faint(remark)));
}

sections.push({
  showImage(item) {
    fill(byId("mapped"), report.classes[argmax(item.logits)]);
    byId("baselines").replaceChildren(...item.baselines.map((one) => baselinePanel(item, one)));
  },
});
