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

const floatsOf = (text) => new Float32Array(bytesOf(text).buffer);

// Each concept's change in log-odds against its first value, as in concepts/propagation.py.
function shiftsOf(item, given) {
  const { propagation, concepts } = report;
  propagation.tables ??= [propagation.rates, propagation.answerRates].map(floatsOf);
  const [[rates, answerRates], size] = [propagation.tables, concepts.length * widest];
  const [priors, change] = [report.manyLabels ? item.logits.map((logit) => [0, logit]) : [item.logits], new Float64Array(size)];
  priors.forEach((prior, decision) => {
    const start = (option) => (decision * prior.length + option) * size;
    const expected = (logits) => {
      const sums = new Float64Array(size);
      softmax(logits).forEach((chance, option) => {
        for (let at = 0, from = start(option); at < size; at++) sums[at] += chance * rates[from + at];
      });
      return sums;
    };
    const evidence = (option) => Object.entries(given).reduce((sum, [concept, value]) => sum + Math.log(answerRates[start(option) + concept * widest + value]), 0);
    const [before, after] = [((item.expected ??= [])[decision] ??= expected(prior)), expected(prior.map((logit, option) => logit + evidence(option)))];
    for (let at = 0; at < size; at++) if (before[at] > 0) change[at] += Math.log(after[at] / before[at]);
  });
  return concepts.map(({ values }, concept) => values.map((_, value) => change[concept * widest + value] - change[concept * widest]));
}

const isPropagated = (given) => report.isLive && report.propagation && Object.keys(given).length > 0;

// The probabilities of each concept's values, after propagation but before the corrections themselves.
function chancesOf(item, given, shifts = isPropagated(given) ? shiftsOf(item, given) : null) {
  if (!report.isLive || !report.propagation) return item.chances;
  item.logs ??= floatsOf(item.terms.logChances);
  return item.chances.map((own, concept) => softmax(own.map((_, value) => item.logs[concept * widest + value] + (shifts?.[concept][value] ?? 0))));
}

function logitsOf(item, given) {
  if (!report.isLive) return item.logits;
  const logits = [...item.logits];
  const add = (terms, weight) => {
    if (weight) for (let at = 0; at < logits.length; at++) logits[at] += weight * terms[at];
  };
  for (const [concept, value] of Object.entries(given)) {
    add(term(item, +concept, value), 1);
    add(term(item, +concept), -1);
  }
  if (!isPropagated(given)) return logits;
  const [shifts, { link }] = [shiftsOf(item, given), item.terms];
  const hardened = (chances) => (link === "choice" ? chances.map((_, value) => +(value === argmax(chances))) : chances);
  const [before, after] = [(item.own ??= chancesOf(item, {}).map(hardened)), chancesOf(item, given, shifts).map(hardened)];
  after.forEach((chances, concept) => {
    if (concept in given) return;
    chances.forEach((chance, value) => {
      if (link !== "logit") return add(term(item, concept, value), chance - before[concept][value]);
      const start = (concept * widest + value) * logits.length;
      add((item.slopes ??= floatsOf(item.terms.slopes)).subarray(start, start + logits.length), shifts[concept][value]);
    });
  });
  return logits;
}

// Each concept's value now, its next likeliest one, and how far correcting it to that lowers a margin.
function reasonsOf(item, given, marginOf) {
  const now = marginOf(logitsOf(item, given));
  return chancesOf(item, given).map((chances, at) => {
    const value = given[at] ?? argmax(chances);
    const other = argmax((at in given ? item.chances[at] : chances).map((chance, own) => (own === value ? -1 : chance)));
    const isMoved = value !== argmax(item.chances[at]) || chances.some((chance, own) => Math.abs(chance - item.chances[at][own]) >= report.propagation?.moved);
    const effect = report.isLive ? now - marginOf(logitsOf(item, { ...given, [at]: other })) : 0;
    return { at, value, other, effect, chance: chances[value], isGiven: at in given, isInferred: isMoved && isPropagated(given) && !(at in given) };
  });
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
  const changes = chancesOf(item, given).map((chances, concept) => {
    if (concept in given) return -1;
    const moves = chances.map((_, value) => distance(probabilitiesOf(logitsOf(item, { ...given, [concept]: value }))));
    const isWorthAsking = Math.max(...moves) >= 2 * LEAST_CHANGE;
    return isWorthAsking ? moves.reduce((sum, move, value) => sum + move * chances[value], 0) : -1;
  });
  return changes[argmax(changes)] < 0 ? -1 : argmax(changes);
}
