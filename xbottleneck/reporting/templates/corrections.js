// What the reader has changed, kept in the browser, and written as a table that load_images reads.
const storageKey = `xbottleneck-${report.id}`;
let changes = {};

function recall() {
  try {
    changes = JSON.parse(localStorage.getItem(storageKey)) ?? changes;
  } catch {
    byId("unsaved").hidden = !byId("download");
  }
  showCount();
}

const changesOf = (index) => changes[index] ?? { values: {} };

function change(index, edit) {
  if (byId("unsaved").hidden) recall(); // another tab may have added some
  const own = changesOf(index);
  edit(own);
  if (Object.keys(own.values).length || "label" in own || "labels" in own) changes[index] = own;
  else delete changes[index];
  try {
    localStorage.setItem(storageKey, JSON.stringify(changes));
  } catch {
    byId("unsaved").hidden = false;
  }
  showCount();
}

function showCount() {
  const [button, count] = [byId("download"), Object.keys(changes).length];
  if (!button) return;
  button.disabled = !count;
  button.textContent = count ? `Download corrections (${count})` : "Download corrections";
}

// An apostrophe keeps a spreadsheet from taking a name for a formula. load_images removes it.
const cell = (text) => `"${(/^'*[=+\-@]/.test(text) ? `'${text}` : text).replaceAll('"', '""')}"`;

function labelCells(item, { label, labels }) {
  if (!report.manyLabels) return [report.classes[label] ?? item.label ?? ""];
  return item.labels.map((shown, at) => ["0", "1"][labels?.[at] ?? shown] ?? "");
}

function asTable() {
  const rows = Object.entries(changes).map(([index, own]) => [
    report.cases[index].name,
    ...labelCells(report.cases[index], own),
    ...report.concepts.map((concept, column) => concept.values[own.values[column]] ?? ""),
    report.table.schema, // in every row, so that any can be deleted
  ]);
  return [report.table.header, ...rows].map((row) => `${row.map(cell).join(",")}\r\n`).join("");
}

function download() {
  // The byte-order mark tells Excel that it is UTF-8.
  const href = URL.createObjectURL(new Blob(["\ufeff", asTable()], { type: "text/csv" }));
  element("a", { href, download: "corrections.csv" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}
