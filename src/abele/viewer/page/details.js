// The side panel: a graph, an op, or the results of a search.

const MOST_LISTED = 100;

const opName = (op) => `${op.type}.${op.id}`;
const opLink = (op) => link(opName(op), () => reveal(op));
const opEntry = (op) => element("div", {}, opLink(op), element("small", {}, `${op.graph.name}, ${op.source}`));
const part = (heading, items) => (items.length ? [element("h3", {}, heading), ...items] : []);

function tensorEntry(tensor, word, ops) {
  const kind = tensor.kind === "tensor" ? "" : `${tensor.kind}, `;
  const links = ops.slice(0, MOST_LISTED).flatMap((op) => [" ", opLink(op)]);
  return element("div", {}, tensor.name, element("small", {}, kind, tensor.type, links.length && ` ${word}`, links));
}

function describeGraph(graph) {
  const callees = [...new Set(graph.ops.flatMap((op) => op.calls))];
  fill(
    "side",
    element("h2", {}, graph.name),
    element("p", {}, `${counted(graph.ops.length, "op")}, ${scaled(graph.flops, "FLOP")}.`),
    element("small", {}, "Click an op for its tensors and source line. Double-click a call to open it."),
    part("Calls", callees.map((callee) => element("div", {}, link(callee.name, () => enter(callee))))),
  );
}

function describeOp(op) {
  fill(
    "side",
    element("h2", {}, opName(op)),
    element("p", {}, op.source),
    op.code && element("code", {}, op.code),
    op.flops && element("p", {}, scaled(op.flops, "FLOP")),
    op.kernel && element("p", {}, `Runs on the native kernel ${op.kernel}.`),
    op.unfused && element("p", { class: "unfused" }, `Not fused. ${op.unfused}`),
    op.calls.map((graph) => element("div", {}, link(`Open ${graph.name}`, () => enter(graph)))),
    part("Inputs", op.inputs.map((t) => tensorEntry(t, "from", t.producer ? [t.producer] : []))),
    part("Outputs", op.outputs.map((t) => tensorEntry(t, "to", t.users))),
    part("Settings", Object.entries(op.settings).map(([key, value]) => element("div", {}, `${key} = ${value}`))),
  );
}

function search(query) {
  const words = query.toLowerCase().split(/\s+/);
  const found = allOps.filter((op) => words.every((word) => op.text.includes(word)));
  fill(
    "side",
    element("h2", {}, `${counted(found.length, "op")} found`),
    found.length > MOST_LISTED && element("small", {}, `These are the first ${MOST_LISTED}. Add a word to narrow them.`),
    found.slice(0, MOST_LISTED).map(opEntry),
  );
}
