// The data, and small pieces of the page. Names are only ever set as text, never as markup.
const byId = (id) => document.getElementById(id);
const every = (selector) => [...document.querySelectorAll(selector)];
const report = JSON.parse(byId("payload").textContent);
const percent = (rate, digits = 1) => `${(100 * rate).toFixed(digits)}%`;
const signed = (value) => `${value <= -0.005 ? "−" : "+"}${Math.abs(value).toFixed(2)}`;

// A name must not reverse the figure beside it, and wraps after its own separators.
const asText = (child) => (typeof child === "string" ? child.replace(/[\u202a-\u202e\u2066-\u2069]/g, "") : child);
const fill = (parent, ...children) => parent?.replaceChildren(...children.filter(Boolean).map(asText));
const wrapping = (name) => name.split(/(?<=[_/.])(?!\d)/).flatMap((part) => [part, element("wbr")]);
const plain = (name) => name.replaceAll("::", ": ").replaceAll("_", " ");

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  fill(made, ...children);
  return made;
}

const faint = (text, tag = "p") => element(tag, { className: "faint" }, text);
const tag = (text, kind = "") => element("span", { className: `tag ${kind}` }, ...wrapping(text));
const button = (text, onclick, className = "") => element("button", { type: "button", onclick, className }, text);
const option = (text, value) => element("option", { value }, text);
const grouped = (items, keyOf) => items.reduce((groups, item) => groups.set(keyOf(item), [...(groups.get(keyOf(item)) ?? []), item]), new Map());
const MOST_LISTED = 4;
const few = (items, show) => [...items.slice(0, MOST_LISTED).map(show), ...(items.length > MOST_LISTED ? [tag(`${items.length - MOST_LISTED} more`)] : [])];

// What the browser remembers for this page, or else `otherwise`.
function recalled(key, otherwise) {
  try {
    return JSON.parse(localStorage.getItem(`xbottleneck-${key}`)) ?? otherwise;
  } catch {
    return otherwise;
  }
}

function remember(key, value) {
  try {
    localStorage.setItem(`xbottleneck-${key}`, JSON.stringify(value));
  } catch {
    byId("unsaved").hidden = false;
  }
}

function saveFile(name, content, type) {
  const href = URL.createObjectURL(new Blob([content], { type }));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}
