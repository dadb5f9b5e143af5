// One image's debate: both claims, the arguments with a running total, and who won and why.
function argumentRow(item, { title, push, total, feature, map }, reach) {
  const sideOf = (value) => (value >= 0 ? 0 : 1);
  const coloured = (value, text) => element("span", { className: ["for", "against"][sideOf(value)] }, text);
  const crops = report.examples[feature].map((src) => element("img", { src, alt: "The same pattern in a training image" }));
  const words = element(
    "div",
    {},
    element(Math.abs(push) >= reach / 2 ? "strong" : "span", {}, title),
    element("p", {}, coloured(push, `for ${item.debate.sides[sideOf(push)]}`)),
    element("p", { className: "faint total" }, `Running total ${signed(total)}: `, coloured(total, `${item.debate.sides[sideOf(total)]} leads`)),
  );
  return element("li", {}, element("div", { className: "crops" }, picture(item, map, `Where ${title} is`), ...crops), words, pushBar(push, reach));
}

function showDebate(item) {
  const { debate } = item;
  const reach = Math.max(...debate.arguments.map(({ push }) => Math.abs(push)));
  fill(byId("debate-question"), debate.question);
  fill(byId("claims"), ...debate.claims.map((claim, at) => element("p", { className: ["for", "against"][at] }, claim)));
  byId("doubt").hidden = !debate.doubt;
  fill(byId("doubt"), debate.doubt);
  fill(byId("arguments"), ...debate.arguments.map((argument) => argumentRow(item, argument, reach)));
  fill(byId("verdict"), `Verdict: ${debate.reason}`);
  fill(byId("balance"), debate.balance);
}

sections.push({ showImage: showDebate });
