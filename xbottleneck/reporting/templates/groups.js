// Concepts in their groups, with a search. A concept that is a group by itself has no heading.
const OPEN_UP_TO = 24;

// Within its group, "wing_colour::red" is just "red".
const shortName = ({ name, group }) => plain(name.startsWith(`${group}::`) ? name.slice(group.length + 2) : name);
const spelling = (text) => plain(text).toLowerCase().replaceAll("colour", "color").replaceAll("grey", "gray");
const matches = (text, search) => spelling(search.value).split(/\s+/).every((word) => spelling(text).includes(word));

// `row(at, name)` makes a concept's element. It gives a function that shows those which pass a test.
function groupConcepts(parent, search, row, isOpen = report.concepts.length <= OPEN_UP_TO) {
  const groups = grouped([...report.concepts.keys()], (at) => report.concepts[at].group);
  const rows = [];
  const sections = [...groups].map(([group, members]) => {
    const named = members.length > 1 ? shortName : ({ name }) => plain(name);
    const list = element("ul", {}, ...members.map((at) => (rows[at] = row(at, named(report.concepts[at])))));
    const heading = element("summary", {}, plain(group), " ", faint("", "span"));
    return [members.length > 1 ? element("details", { open: isOpen }, heading, list) : list, members];
  });
  const none = faint("No concept matches.");
  fill(parent, ...sections.map(([section]) => section), none);
  none.hidden = true;
  return (passes = null) => {
    report.concepts.forEach(({ name, group, place }, at) => {
      rows[at].hidden = !matches(`${group} ${name} ${place ?? ""}`, search) || (passes !== null && !passes(at));
    });
    for (const [section, members] of sections) {
      section.hidden = members.every((at) => rows[at].hidden);
      section.open = isOpen || passes !== null || search.value !== "";
    }
    none.hidden = rows.some((one) => !one.hidden);
  };
}
