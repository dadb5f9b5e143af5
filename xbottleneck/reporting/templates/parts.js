// The data, and small pieces of the page. Names are only ever set as text, never as markup.
const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("payload").textContent);
const percent = (rate, digits = 1) => `${(100 * rate).toFixed(digits)}%`;

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

const faint = (text, tag = "p") => element(tag, { className: "faint" }, text);
// A long name wraps after its underscores and slashes, rather than in the middle of a word.
const wrapping = (name) => name.split(/(?<=[_/])/).flatMap((part) => [part, element("wbr")]);
const option = (text, value) => element("option", { value }, text);
const MOST_LISTED = 4;
const few = (items, show) => [
  ...items.slice(0, MOST_LISTED).map(show),
  ...(items.length > MOST_LISTED ? [element("span", { className: "tag" }, `${items.length - MOST_LISTED} more`)] : []),
];

// A bar from one share of its track to another.
function track(from, to) {
  const fill = element("span", { className: to < from ? "against" : "" });
  fill.style.left = percent(Math.min(from, to));
  fill.style.width = percent(Math.abs(to - from));
  return element("span", { className: "track" }, fill);
}

// The image, in grey under a map if there is one, so that every colour means evidence.
function picture(item, map, alt) {
  const frame = element("span", { className: "picture" }, element("img", { src: item.picture, alt }));
  if (!map) return frame;
  const canvas = frame.appendChild(element("canvas", { width: 160, height: 160 }));
  const grey = element("img", { src: map });
  grey.onload = () => {
    const context = canvas.getContext("2d", { willReadFrequently: true });
    context.drawImage(grey, 0, 0, canvas.width, canvas.height);
    const pixels = context.getImageData(0, 0, canvas.width, canvas.height);
    for (let at = 0, bytes = pixels.data; at < bytes.length; at += 4) {
      const heat = bytes[at];
      for (let part = 0; part < 3; part++) bytes[at + part] = report.colours[3 * heat + part];
      bytes[at + 3] = 166 * Math.sqrt(heat / 255);
    }
    context.putImageData(pixels, 0, 0);
  };
  return frame;
}
