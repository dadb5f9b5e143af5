// One image's debate, a round at a time.
function argumentPanel(item, argument, side) {
  const crops = report.examples[argument.feature].map((src) => element("img", { src, alt: "A training image with the same evidence" }));
  return element(
    "div",
    {},
    element("p", {}, element("strong", {}, side), argument.won && " wins"),
    picture(item, argument.map, `Where the ${side.toLowerCase()}'s evidence is`),
    element("p", {}, "This looks like ", element("bdi", {}, argument.claim), " ", faint(`(weight ${argument.weight.toFixed(2)})`, "span")),
    crops.length && faint("The same evidence in training images:"),
    element("div", { className: "examples" }, ...crops),
  );
}

function showRound(item, round) {
  const { debate } = item;
  const rounds = debate.arguments.length / 2;
  byId("decision").textContent = debate.decision;
  Object.assign(byId("doubt"), { hidden: !debate.doubt, textContent: debate.doubt });
  byId("round").textContent = `Round ${round + 1} of ${rounds}`;
  const panels = ["Proponent", "Opponent"].map((side, at) => argumentPanel(item, debate.arguments[2 * round + at], side));
  byId("arguments").replaceChildren(...panels);
  const [claims, verdict] = debate.ending;
  const ending = [element("p", {}, claims), element("p", {}, element("strong", {}, verdict))];
  byId("ending").replaceChildren(...(round === rounds - 1 ? ending : []));
  for (const [id, other] of [["earlier-round", round - 1], ["later-round", round + 1]]) {
    const exists = other >= 0 && other < rounds;
    // Not `disabled`, which would throw the keyboard's focus off the button.
    Object.assign(byId(id), { ariaDisabled: String(!exists), onclick: () => exists && showRound(item, other) });
  }
}
