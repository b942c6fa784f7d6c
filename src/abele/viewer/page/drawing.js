// Some consecutive ops of a graph, as an SVG picture that dagre lays out.

const LONGEST_LABEL = 36;
const MOST_VALUES = 3;
const CHARACTER_WIDTH = 7.3;
const LINE_HEIGHT = 15;

const clipped = (text) => (text.length > LONGEST_LABEL ? `…${text.slice(1 - LONGEST_LABEL)}` : text);

function opLines(op) {
  const title = op.type === "Loop" ? `Loop × ${op.settings.count}` : op.type;
  const results = op.outputs.length > 1 ? counted(op.outputs.length, "output") : op.outputs[0]?.type;
  return [title, ...op.calls.map((graph) => `▸ ${graph.name}`), results].filter(Boolean);
}

// A value is drawn beside each op that uses it, since edges across the whole picture would bury it.
function valueBoxes(tensors, noun) {
  if (tensors.length > MOST_VALUES) return [[counted(tensors.length, noun)]];
  if (tensors.length > 1) return [tensors.map((tensor) => tensor.name)];
  return tensors.map((tensor) => [tensor.name, tensor.type]);
}

function layOut(ops) {
  const layout = new dagre.graphlib.Graph().setGraph({ nodesep: 18, ranksep: 20, marginx: 16, marginy: 16 });
  layout.setDefaultEdgeLabel(() => ({}));
  const add = (lines, op) => {
    const name = op ? `op${op.id}` : `value${layout.nodeCount()}`;
    lines = lines.map(clipped);
    const width = 20 + CHARACTER_WIDTH * Math.max(...lines.map((line) => line.length));
    layout.setNode(name, { lines, op, width, height: 10 + LINE_HEIGHT * lines.length });
    return name;
  };
  const shown = new Map(ops.map((op, position) => [op, position]));
  for (const op of ops) add(opLines(op), op);
  for (const op of ops) {
    const name = `op${op.id}`;
    const inputs = [...new Set(op.inputs)];
    const given = inputs.filter((tensor) => !shown.has(tensor.producer));
    const leaving = op.outputs.filter((t) => t.isOutput || t.users.some((user) => !shown.has(user)));
    // Connected ops get a row each, in the order that they run. In fewer rows, layers drift sideways.
    for (const { producer } of inputs.filter((tensor) => shown.has(tensor.producer))) {
      layout.setEdge(`op${producer.id}`, name, { minlen: Math.max(1, shown.get(op) - shown.get(producer)) });
    }
    for (const lines of valueBoxes(given, "input")) layout.setEdge(add(lines), name);
    for (const lines of valueBoxes(leaving, "output")) layout.setEdge(name, add(lines));
  }
  dagre.layout(layout);
  return layout;
}

function drawNode({ x, y, width, height, lines, op }) {
  const kind = !op ? "value" : `op ${op.unfused ? "unfused" : op.kernel ? "native" : op.calls.length ? "call" : ""}`;
  const behaviour = op && {
    id: `op${op.id}`,
    tabindex: 0,
    click: () => select(op),
    keydown: (event) => event.key === "Enter" && select(op),
    dblclick: () => op.calls.length && enter(op.calls[0]),
  };
  return shape(
    "g",
    { class: `node ${kind}`, transform: `translate(${x} ${y - height / 2})`, ...behaviour },
    shape("rect", { x: -width / 2, width, height, rx: op ? 4 : 14 }),
    lines.map((line, index) => shape("text", { y: 16 + LINE_HEIGHT * index }, line)),
  );
}

function draw(ops) {
  const layout = layOut(ops);
  const { width, height } = layout.graph();
  const arrow = { id: "arrow", viewBox: "0 0 8 8", refX: 8, refY: 4, markerWidth: 7, markerHeight: 7, orient: "auto" };
  const points = (edge) => layout.edge(edge).points.map(({ x, y }) => `${x},${y}`).join(" ");
  return shape(
    "svg",
    { viewBox: `0 0 ${width} ${height}` },
    shape("marker", arrow, shape("path", { d: "M0 0L8 4L0 8z" })),
    layout.edges().map((edge) => shape("polyline", { class: "edge", points: points(edge) })),
    layout.nodes().map((name) => drawNode(layout.node(name))),
  );
}
