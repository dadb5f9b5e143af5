// What the reader has changed, kept in the browser, and written as a table that load_images reads.
// It is filed by image name, so that it carries into a new page of the same images.
let changes = {};
const undoSteps = [];

function recall() {
  if (byId("unsaved").hidden) changes = recalled(report.id, {});
  showCount();
}

const isChanged = (index) => Object.hasOwn(changes, report.cases[index].name);
const changesOf = (index) => (isChanged(index) ? changes[report.cases[index].name] : { values: {} });

function store(name, own) {
  if (own) changes[name] = own;
  else delete changes[name];
  remember(report.id, changes);
  showCount();
}

function change(index, edit) {
  recall(); // another tab may have added some
  const item = report.cases[index];
  const own = structuredClone(changesOf(index));
  edit(own);
  const isEmpty = !Object.keys({ ...own.values, ...own.labels, ...own.points }).length && !("label" in own);
  if (isEmpty && !isChanged(index)) return;
  undoSteps.push({ index, before: isChanged(index) && changesOf(index) });
  store(item.name, !isEmpty && { ...own, cells: labelCells(item, own) });
}

// Takes back the last change. It gives the index of that image, if there was one.
function undo() {
  const step = undoSteps.pop();
  recall();
  if (step) store(report.cases[step.index].name, step.before);
  return step?.index;
}

function showCount() {
  const [download, count] = [byId("download"), Object.keys(changes).length];
  if (!download) return;
  download.disabled = !count;
  download.textContent = count ? `Download corrections (${count})` : "Download corrections";
  byId("undo").ariaDisabled = String(!undoSteps.length);
}

// An apostrophe keeps a spreadsheet from taking a name for a formula. load_images removes it.
const cell = (text) => `"${(/^'*[=+\-@]/.test(text) ? `'${text}` : text).replaceAll('"', '""')}"`;
const pointsCell = (points) => (points ? points.map((point) => point.join(" ")).join("; ") || "not seen" : "");

function labelCells(item, { label, labels }) {
  if (!report.manyLabels) return [report.classes[label] ?? item.label ?? ""];
  return item.labels.map((shown, at) => ["0", "1"][labels?.[at] ?? shown] ?? "");
}

function asTable() {
  const rows = Object.entries(changes).map(([name, own]) => [
    name,
    ...own.cells,
    ...report.concepts.map((concept, column) => concept.values[own.values[column]] ?? ""),
    ...report.places.map((_, column) => pointsCell(own.points?.[column])),
    report.table.schema, // in every row, so that any can be deleted
  ]);
  return [report.table.header, ...rows].map((row) => `${row.map(cell).join(",")}\r\n`).join("");
}

// The byte-order mark tells Excel that it is UTF-8.
byId("download")?.addEventListener("click", () => saveFile("corrections.csv", `\ufeff${asTable()}`, "text/csv"));
