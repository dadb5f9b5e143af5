// Images with maps over them, and bars.

// A bar from one share of its track to another.
function track(from, to) {
  const fill = element("span", { className: to < from ? "against" : "" });
  fill.style.left = percent(Math.min(from, to));
  fill.style.width = percent(Math.abs(to - from));
  return element("span", { className: "track" }, fill);
}

// A weight, as a number and as a bar about the middle. `reach` is the largest that is shown.
const pushBar = (push, reach) => element("div", { className: "push" }, signed(push), track(0.5, 0.5 + push / (2 * reach || 1)));
const bytesOf = (text) => Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));

// The map of one value of a concept, as a small grey canvas.
function conceptMap(item, concept, value) {
  const at = report.concepts.slice(0, concept).reduce((sum, { values }) => sum + values.length, value);
  const [height, width] = item.maps.size;
  item.maps.values ??= bytesOf(item.maps.bytes);
  const heat = item.maps.values.subarray(at * height * width, (at + 1) * height * width);
  const canvas = element("canvas", { width, height });
  canvas.getContext("2d").putImageData(new ImageData(Uint8ClampedArray.from([...heat].flatMap((one) => [one, one, one, 255])), width), 0, 0);
  return canvas;
}

// The image, in grey under a map if there is one, so that every colour means evidence.
function picture(item, map, alt) {
  const frame = element("span", { className: "picture" }, element("img", { src: item.picture, alt }));
  if (!map) return frame;
  const canvas = frame.appendChild(element("canvas", { width: 96, height: 96 }));
  const colour = (grey) => {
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
  if (typeof map === "string") element("img", { src: map, onload: ({ target }) => colour(target) });
  else colour(map);
  return frame;
}
