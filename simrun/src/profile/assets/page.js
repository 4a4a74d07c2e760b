// The text of the page. Everything goes in through `textContent`, so that names stay text.

/** @type {(parent: HTMLElement, tag: string, text?: string) => HTMLElement} */
const add = (parent, tag, text = "") => {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  return element;
};

/** @type {(section: HTMLElement, table: Table) => void} */
const addTable = (section, { title, columns, figures, rows, notes }) => {
  add(section, "h2", title);
  const table = add(section, "table");
  for (const cells of rows.length ? [columns, ...rows] : []) {
    const line = add(table, "tr");
    cells.forEach((text, column) => {
      add(line, cells === columns ? "th" : "td", text).classList.toggle("figure", column < figures);
    });
  }
  notes.forEach((note) => add(section, "p", note));
};

document.title = byId("command").textContent = page.command;
const { length: count } = page.findings;
if (count) add(byId("findings"), "h2", `${count} finding${count === 1 ? "" : "s"}`);
page.findings.forEach(({ title, text }, index) => {
  const details = add(byId("findings"), "details");
  details.toggleAttribute("open", index === 0);
  add(details, "summary", title);
  add(details, "pre", text);
});
addTable(byId("waste"), page.profile.waste);
addTable(byId("constructs"), page.profile.constructs);
COLOURS.forEach(([name, colour]) => (add(byId("legend"), "li", name).style.borderColor = colour));
if (events) startTimeline();
else byId("timeline").hidden = true;
