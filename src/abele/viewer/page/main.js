// Where the reader is, and how that changes.

// Layout time grows faster than the number of ops, so a long graph is drawn a stretch at a time.
const OPS_PER_PAGE = 80;
const TABS = { graphs: "Graphs", variables: "Variables", costs: "Memory and FLOPs", kernels: "Kernels" };

const allOps = program.graphs.flatMap((graph) => graph.ops);
const view = { path: [], page: 0, zoom: 1 };

function connect(graph) {
  for (const tensor of graph.tensors) tensor.users = [];
  for (const index of graph.outputs) graph.tensors[index].isOutput = true;
  for (const op of graph.ops) {
    op.graph = graph;
    op.inputs = op.inputs.map((index) => graph.tensors[index]);
    op.outputs = op.outputs.map((index) => graph.tensors[index]);
    op.calls = op.calls.map((index) => program.graphs[index]);
    for (const tensor of new Set(op.inputs)) tensor.users.push(op);
    for (const tensor of op.outputs) tensor.producer = op;
    const names = [...op.inputs, ...op.outputs, ...op.calls].map(({ name }) => name);
    op.text = [opName(op), op.source, op.code, ...names].join("\n").toLowerCase();
  }
}

// The shortest chain of calls from the main graph to each other one. A Map's loop meets what is added to it.
function findPaths() {
  const paths = new Map([[program.graphs[0], [program.graphs[0]]]]);
  for (const [graph, path] of paths) {
    for (const callee of graph.ops.flatMap((op) => op.calls)) {
      if (!paths.has(callee)) paths.set(callee, [...path, callee]);
    }
  }
  return paths;
}

function showTab(shown) {
  for (const id in TABS) byId(id).hidden = id !== shown;
  const tab = ([id, name]) => element("button", { click: () => showTab(id), "aria-current": id === shown }, name);
  fill("tabs", Object.entries(TABS).map(tab));
}

function zoomTo(zoom) {
  view.zoom = zoom;
  const picture = byId("canvas").querySelector("svg");
  picture?.setAttribute("width", picture.viewBox.baseVal.width * zoom);
}

function zoomToFit(smallest) {
  const width = byId("canvas").querySelector("svg")?.viewBox.baseVal.width ?? 1;
  zoomTo(Math.max(smallest, Math.min(1, (byId("canvas").clientWidth - 20) / width)));
}

function pageMenu(count, page, choose) {
  const stretch = (_, index) => `ops ${index * OPS_PER_PAGE + 1} to ${Math.min(count, (index + 1) * OPS_PER_PAGE)} of ${count}`;
  const options = Array.from({ length: Math.ceil(count / OPS_PER_PAGE) }, stretch).map((text) => element("option", {}, text));
  const menu = element("select", { "aria-label": "Ops shown", change: () => choose(menu.selectedIndex) }, options);
  menu.selectedIndex = page;
  return menu;
}

function show(path, page = 0) {
  Object.assign(view, { path, page });
  const graph = path.at(-1);
  const first = page * OPS_PER_PAGE;
  const ops = graph.ops.slice(first, first + OPS_PER_PAGE);
  const turn = (text, step, possible) => Object.assign(link(text, () => show(path, page + step)), { disabled: !possible });
  showTab("graphs");
  fill("path", path.map((outer, depth) => [depth && "›", link(outer.name, () => show(path.slice(0, depth + 1)))]));
  fill(
    "pager",
    graph.ops.length > OPS_PER_PAGE && [
      turn("Earlier", -1, page > 0),
      pageMenu(graph.ops.length, page, (chosen) => show(path, chosen)),
      turn("Later", 1, first + ops.length < graph.ops.length),
    ],
  );
  fill("canvas", ops.length && draw(ops));
  zoomToFit(0.7);
  if (ops.length) centre(ops[0]);
  describeGraph(graph);
}

const centre = (op) => byId(`op${op.id}`).scrollIntoView({ block: "center", inline: "center", container: "nearest" });

function enter(graph) {
  const isCalledHere = view.path.at(-1).ops.some((op) => op.calls.includes(graph));
  show(isCalledHere ? [...view.path, graph] : paths.get(graph));
}

function select(op) {
  document.querySelector(".selected")?.classList.remove("selected");
  byId(`op${op.id}`).classList.add("selected");
  describeOp(op);
}

function reveal(op) {
  const page = Math.floor(op.graph.ops.indexOf(op) / OPS_PER_PAGE);
  const isHere = op.graph === view.path.at(-1);
  if (!isHere || page !== view.page) show(isHere ? view.path : paths.get(op.graph), page);
  showTab("graphs");
  select(op);
  centre(op);
}

program.graphs.forEach(connect);
const paths = findPaths();
listVariables();
listCosts();
listKernels();
fill("error", program.error && `The program does not compile.\n${program.error}`);
byId("error").hidden = !program.error;
fill(
  "zoom",
  link("Smaller", () => zoomTo(view.zoom / 1.25)),
  link("Larger", () => zoomTo(view.zoom * 1.25)),
  link("Fit", () => zoomToFit(0)),
);
for (const event of ["input", "focus"]) {
  byId("search").addEventListener(event, ({ target }) =>
    target.value.trim() ? search(target.value.trim()) : describeGraph(view.path.at(-1)),
  );
}
show([program.graphs[0]]);
