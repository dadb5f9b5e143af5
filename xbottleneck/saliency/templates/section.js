// The heat maps of one image.
function baselinePanel(item, { name, map, isBlank, error }) {
  const doubt = error > 0 && `Unreliable here: its values miss their total by ${percent(error, 0)}.`;
  const remark = isBlank ? "It finds nothing that speaks for the answer." : doubt;
  return element("figure", {}, picture(item, map, `The map of ${name}`), element("figcaption", {}, name, remark && faint(remark)));
}

sections.push({
  showImage(item) {
    fill(byId("mapped"), report.classes[argmax(item.logits)]);
    byId("baselines").replaceChildren(...item.baselines.map((one) => baselinePanel(item, one)));
  },
});
