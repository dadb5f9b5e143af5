// One image's debate: the verdict over one large map, the precedents, and the arguments.
function argumentRow(item, { title, push, total, feature, code, pattern, confirmed, test, remark, crop }, reach) {
  const sideOf = (value) => (value >= 0 ? 0 : 1);
  const coloured = (value, text) => element("span", { className: ["for", "against"][sideOf(value)] }, text);
  const examples = (report.examples[feature] ?? []).slice(0, 3).map((src) => element("img", { src, alt: "A region of the same kind in a training image" }));
  const card = report.audit?.audit === report.debateAudit && report.patterns.find(({ id }) => id === pattern);
  const words = element(
    "div",
    {},
    element(confirmed ? "strong" : "span", {}, title),
    card && element("p", {}, "In the audit: ", element("a", { href: `#pattern-${pattern}` }, card.title)),
    element("p", {}, coloured(push, `for ${item.debate.sides[sideOf(push)]}`)),
    remark && element("p", { className: "against" }, `The audit found that ${remark}.`),
    faint(`Test: ${test}`),
    element("p", { className: "faint total" }, `Running total ${signed(total)}: `, coloured(total, `${item.debate.sides[sideOf(total)]} leads`)),
  );
  const here = element("img", { src: crop, className: "here", alt: `A close-up of ${title} in this image` });
  const unlike = code < 0 && faint("It matches no pattern of this class.");
  return element("li", {}, element("div", { className: "crops" }, here, unlike, ...examples), words, pushBar(push, reach));
}

function mapLabel([text, x, y, isFor]) {
  const label = element("span", { className: isFor ? "for" : "against" }, text);
  Object.assign(label.style, { left: `${100 * x}%`, top: `${100 * y}%` });
  return label;
}

function precedentRow(rows, side, className) {
  const images = rows.map((row) => element("img", { src: report.precedents[row], alt: `A training image labelled ${side}` }));
  return rows.length > 0 && element("div", {}, element("p", { className }, `The most similar training images labelled ${side}`), element("div", { className: "crops" }, ...images));
}

function showDebate(item) {
  const { debate } = item;
  const reach = Math.max(...debate.arguments.map(({ push }) => Math.abs(push)));
  fill(byId("verdict"), debate.reason);
  fill(byId("verdict-map"), element("img", { src: debate.map, alt: "The image, with the main regions outlined in their side's colour" }), ...debate.labels.map(mapLabel));
  fill(byId("warning"), debate.warning);
  fill(byId("precedents"), ...debate.precedents.map((rows, at) => precedentRow(rows, debate.sides[at], ["for", "against"][at])));
  fill(byId("claims"), ...debate.claims.map((claim, at) => element("p", { className: ["for", "against"][at] }, claim)));
  byId("doubt").hidden = !debate.doubt;
  fill(byId("doubt"), debate.doubt);
  fill(byId("start"), `The running total starts at ${signed(debate.start)}, and a positive total favours ${debate.sides[0]}.`);
  fill(byId("arguments"), ...debate.arguments.map((argument) => argumentRow(item, argument, reach)));
  fill(byId("balance"), debate.balance);
  if (report.audit?.audit === report.debateAudit) byId("debate").dataset.names = debate.arguments.map(({ pattern }) => pattern ?? -1).join(" ");
}

sections.push({ showImage: showDebate, tags: (item) => item.debate.isContested && tag("doubtful debate") });
