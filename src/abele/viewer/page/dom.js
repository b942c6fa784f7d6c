// Making elements. A string always becomes a text node, so no name from the program is read as markup.

const byId = (id) => document.getElementById(id);
const program = JSON.parse(byId("data").textContent);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  for (const child of children.flat(2)) if (child) node.append(child);
  return node;
}

const element = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const shape = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const link = (text, click) => element("button", { click }, text);

function fill(id, ...children) {
  byId(id).replaceChildren();
  filled(byId(id), {}, children);
}

function table(headings, rows) {
  const row = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, cell)));
  return element("table", {}, row("th", headings), rows.map((cells) => row("td", cells)));
}

function scaled(value, unit) {
  const power = Math.min(5, Math.floor(Math.log10(Math.max(value, 1)) / 3));
  return `${Number((value / 1000 ** power).toPrecision(4))} ${["", "k", "M", "G", "T", "P"][power]}${unit}`;
}

const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
