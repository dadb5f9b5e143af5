// The model's class layer. `given` maps a concept's index to the index of its corrected value.
const argmax = (values) => values.reduce((best, value, at) => (value > values[best] ? at : best), 0);
const [SURE, LEAST_CHANGE] = [0.7, 0.01];
const widest = Math.max(0, ...report.concepts.map((concept) => concept.values.length));

function softmax(logits) {
  const top = logits[argmax(logits)];
  const weights = logits.map((logit) => Math.exp(logit - top));
  const total = weights.reduce((sum, weight) => sum + weight);
  return weights.map((weight) => weight / total);
}

const probabilitiesOf = (logits) => (report.manyLabels ? logits.map((logit) => 1 / (1 + Math.exp(-logit))) : softmax(logits));

// One concept's part of every logit: under a value, or as the model read it.
function term(item, concept, value = -1) {
  item.table ??= Float32Array.from(new Int16Array(bytesOf(item.terms.steps).buffer), (steps) => steps * item.terms.step);
  const start = (concept * (widest + 1) + value + 1) * item.logits.length;
  return item.table.subarray(start, start + item.logits.length);
}

function moved(item, logits, concept, value) {
  const [before, after] = [term(item, concept), term(item, concept, value)];
  return logits.map((logit, at) => logit + after[at] - before[at]);
}

function logitsOf(item, given) {
  const changes = report.isLive ? Object.entries(given) : [];
  return changes.reduce((logits, [concept, value]) => moved(item, logits, +concept, value), item.logits);
}

// The open concept whose answer the model expects to move the probabilities most, or -1.
function nextQuestion(item, given) {
  if (!report.isLive) {
    const asked = report.concepts.findIndex((concept) => concept.name === item.question);
    return asked in given ? -1 : asked;
  }
  const logits = logitsOf(item, given);
  const now = probabilitiesOf(logits);
  const distance = (other) => other.reduce((sum, chance, at) => sum + Math.abs(chance - now[at]), 0);
  const changes = item.chances.map((chances, concept) => {
    const moves = chances.map((_, value) => distance(probabilitiesOf(moved(item, logits, concept, value))));
    const isWorthAsking = !(concept in given) && Math.max(...moves) >= 2 * LEAST_CHANGE;
    return isWorthAsking ? moves.reduce((sum, move, value) => sum + move * chances[value], 0) : -1;
  });
  return changes[argmax(changes)] < 0 ? -1 : argmax(changes);
}

// The value that a concept's push comes from, or -1. Confirming it never reverses the push.
function pushingValue(item, concept, best) {
  const [chances, push] = [item.chances[concept], report.isLive ? term(item, concept)[best] : 0];
  if (!push) return argmax(chances);
  const pushes = chances.map((_, value) => Math.sign(push) * term(item, concept, value)[best]);
  if (pushes[argmax(chances)] >= (Math.abs(push) < 0.005 ? 0 : Math.abs(push) / 4)) return argmax(chances);
  const most = argmax(pushes.map((one, value) => one * Math.max(chances[value], 1e-9)));
  return pushes[most] > 0 ? most : -1;
}
