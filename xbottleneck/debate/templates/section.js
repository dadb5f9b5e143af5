// One image's debate: both claims, the arguments with a running total, and who won and why.
function argumentRow(item, { title, push, total, feature, code, confirmed, test, remark, crop, map }, reach) {
  const sideOf = (value) => (value >= 0 ? 0 : 1);
  const coloured = (value, text) => element("span", { className: ["for", "against"][sideOf(value)] }, text);
  const examples = (report.examples[feature] ?? []).slice(0, 3).map((src) => element("img", { src, alt: "The same pattern in a training image" }));
  const hasCard = report.audit?.audit === report.debateAudit && report.patterns.some(({ id }) => id === code);
  const words = element(
    "div",
    {},
    element(confirmed ? "strong" : "span", {}, hasCard ? element("a", { href: `#pattern-${code}` }, title) : title),
    element("p", {}, coloured(push, `for ${item.debate.sides[sideOf(push)]}`)),
    remark && element("p", { className: "against" }, `The audit found that ${remark}.`),
    faint(`When hidden: ${test}`),
    element("p", { className: "faint total" }, `Running total ${signed(total)}: `, coloured(total, `${item.debate.sides[sideOf(total)]} leads`)),
  );
  const here = element("img", { src: crop, className: "here", alt: `A close-up of ${title} in this image` });
  const unlike = code < 0 && faint("It looks like no pattern of this class.");
  return element("li", {}, element("div", { className: "crops" }, here, unlike, ...examples, picture(item, map, `Where ${title} is`)), words, pushBar(push, reach));
}

function showDebate(item) {
  const { debate } = item;
  const reach = Math.max(...debate.arguments.map(({ push }) => Math.abs(push)));
  fill(byId("debate-question"), debate.question);
  fill(byId("claims"), ...debate.claims.map((claim, at) => element("p", { className: ["for", "against"][at] }, claim)));
  byId("doubt").hidden = !debate.doubt;
  fill(byId("doubt"), debate.doubt);
  fill(byId("start"), `Starting score: ${signed(debate.start)}`);
  fill(byId("arguments"), ...debate.arguments.map((argument) => argumentRow(item, argument, reach)));
  fill(byId("verdict"), `Verdict: ${debate.reason}`);
  fill(byId("balance"), debate.balance);
  if (report.audit?.audit === report.debateAudit) byId("debate").dataset.names = debate.arguments.map(({ code }) => code).join(" ");
}

sections.push({ showImage: showDebate, tags: (item) => item.debate.isContested && tag("close debate") });
