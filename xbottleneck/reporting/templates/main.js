// The address's fragment names the page, so that Back and a reload work.
let openImage = null;

function route(event) {
  const [, name, number, query] = /^#([a-z]+(?:-[a-z]+)?)-?(\d*)(?:\?(.*))?$/.exec(location.hash) ?? [];
  const index = name === "image" && number in report.cases ? +number : null;
  const found = name === "pattern" ? document.querySelector(`.pattern[data-id="${number}"]`) : byId(name);
  const target = found?.closest("section:not(#image-page)") && found;
  const wanted = target?.closest("section").id.replace("-page", "") ?? (name === "image" && index === null ? "gallery" : name);
  const page = byId(`${wanted}-page`) ? wanted : "overview";
  for (const section of every("main > section")) section.hidden = section.id !== `${page}-page`;
  for (const link of every("nav a")) link.ariaCurrent = link.hash === `#${page === "image" ? "gallery" : page}` ? "page" : null;
  setFilters(query);
  if (page === "gallery") showGallery();
  const pressed = document.activeElement;
  if (page === "image") showImage(index);
  if (target) {
    Object.assign(target.closest("details") ?? {}, { open: true, hidden: false });
    target.scrollIntoView();
    target.focus();
  } else if (event) {
    const tileLeft = page === "gallery" && byId(`tile-${openImage}`);
    const step = page === "image" && pressed.matches("#next[href], #previous[href]") && pressed;
    scrollTo(0, 0);
    (tileLeft || step || byId(`${page}-page`).querySelector("h2")).focus();
  }
  if (event && history.state && !target) scrollTo(0, history.state.top);
  openImage = index;
}

recall();
setUpGallery();
for (const section of sections) section.setUp?.();
for (const id of ["true-class", "about"]) byId(id)?.append(...report.classes.map(option));
for (const link of document.querySelectorAll("[data-to]")) link.onclick = () => byId(link.dataset.to).scrollIntoView();
for (const copy of every(".command button")) {
  copy.onclick = () => {
    getSelection().selectAllChildren(copy.parentNode.querySelector("code:not([hidden])"));
    document.execCommand("copy"); // the newer clipboard is not open to a page that is served over http
  };
}
byId("undo")?.addEventListener("click", () => {
  const index = undo() ?? openImage;
  if (index === openImage) showAnswer(index);
  else location.hash = imageAddress(index);
});
// Back returns to where the reader was when they followed a link.
addEventListener("click", ({ target }) => target.closest("a[href^='#']") && history.replaceState({ top: scrollY }, ""));
addEventListener("hashchange", route);
addEventListener("storage", () => {
  recall();
  for (const section of sections) section.recall?.();
  if (openImage !== null) showAnswer(openImage);
  if (!byId("gallery-page").hidden) showGallery();
});
route();
