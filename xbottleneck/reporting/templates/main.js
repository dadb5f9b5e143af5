// The address's fragment names the page, so that Back and a reload work.
let openImage = null;

function route(event) {
  const index = Number(/^#image-(\d+)$/.exec(location.hash)?.[1]);
  const page = index in report.cases ? "image" : location.hash === "#gallery" ? "gallery" : "overview";
  for (const name of ["overview", "gallery", "image"]) byId(`${name}-page`).hidden = name !== page;
  const [first, second] = document.querySelectorAll("nav a");
  first.ariaCurrent = page === "overview" ? "page" : null;
  second.ariaCurrent = page === "overview" ? null : "page";
  if (page === "gallery") showGallery();
  if (page === "image") showImage(index);
  if (event) {
    const tileLeft = page === "gallery" && document.querySelector(`#tiles a[href="#image-${openImage}"]`);
    scrollTo(0, 0);
    (tileLeft || byId(`${page}-page`).querySelector("h2")).focus();
  }
  openImage = page === "image" ? index : null;
}

recall();
setUpGallery();
for (const id of ["true-class", "about"]) byId(id)?.append(...report.classes.map(option));
byId("download")?.addEventListener("click", download);
addEventListener("hashchange", route);
addEventListener("storage", () => {
  recall();
  if (openImage !== null) showAnswer(openImage);
});
route();
