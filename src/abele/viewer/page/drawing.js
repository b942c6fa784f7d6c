// Some consecutive ops of a graph, as an SVG picture that dagre lays out.

const LONGEST_LABEL = 36;
// In ops. A tensor that is used later than this is named at both ends instead.
const LONGEST_EDGE = 12;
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
  if (tensors.length > 2) return [tensors.map((tensor) => tensor.name)];
  return tensors.map((tensor) => [tensor.name, tensor.type]);
}

const isJoined = (positions, from, to) => positions.get(to) - positions.get(from) <= LONGEST_EDGE;

// The sets of ops that edges join. Laid out together, they would stand side by side, far too wide.
function clusters(positions) {
  const joins = new dagre.graphlib.Graph();
  for (const [op, position] of positions) {
    joins.setNode(position, op);
    for (const { producer } of op.inputs) {
      if (isJoined(positions, producer, op)) joins.setEdge(positions.get(producer), position);
    }
  }
  return dagre.graphlib.alg.components(joins).map((names) => names.toSorted((a, b) => a - b).map((name) => joins.node(name)));
}

function layOut(ops, positions) {
  const layout = new dagre.graphlib.Graph().setGraph({ nodesep: 18, ranksep: 20, marginx: 16, marginy: 10 });
  layout.setDefaultEdgeLabel(() => ({}));
  const add = (lines, op) => {
    const name = op ? `op${op.id}` : `value${layout.nodeCount()}`;
    lines = lines.map(clipped);
    const width = 20 + CHARACTER_WIDTH * Math.max(...lines.map((line) => line.length));
    layout.setNode(name, { lines, op, width, height: 10 + LINE_HEIGHT * lines.length });
    return name;
  };
  for (const op of ops) {
    const name = add(opLines(op), op);
    const given = [];
    for (const tensor of new Set(op.inputs)) {
      const { producer } = tensor;
      if (!isJoined(positions, producer, op)) given.push(tensor);
      // A row for each op in between: packed into fewer rows, a stack of layers drifts sideways.
      else layout.setEdge(`op${producer.id}`, name, { minlen: Math.max(1, positions.get(op) - positions.get(producer)) });
    }
    const leaving = op.outputs.filter((t) => t.isOutput || t.users.some((user) => !isJoined(positions, op, user)));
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
  const positions = new Map(ops.map((op, position) => [op, position]));
  const layouts = clusters(positions).map((cluster) => layOut(cluster, positions));
  const width = Math.max(...layouts.map((layout) => layout.graph().width));
  let height = 0;
  const stacked = layouts.map((layout) => {
    const transform = `translate(${(width - layout.graph().width) / 2} ${height})`;
    const points = (edge) => layout.edge(edge).points.map(({ x, y }) => `${x},${y}`).join(" ");
    height += layout.graph().height;
    return shape(
      "g",
      { transform },
      layout.edges().map((edge) => shape("polyline", { class: "edge", points: points(edge) })),
      layout.nodes().map((name) => drawNode(layout.node(name))),
    );
  });
  const arrow = { id: "arrow", viewBox: "0 0 8 8", refX: 8, refY: 4, markerWidth: 7, markerHeight: 7, orient: "auto" };
  return shape("svg", { viewBox: `0 0 ${width} ${height}` }, shape("marker", arrow, shape("path", { d: "M0 0L8 4L0 8z" })), stacked);
}
