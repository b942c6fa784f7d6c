// The sheets of variables, costs and kernels.

function listVariables() {
  const variables = program.variables.toSorted((a, b) => b.bytes - a.bytes);
  const total = variables.reduce((sum, variable) => sum + variable.bytes, 0);
  const spacing = (v) => (v.stride === null ? ", irregular" : v.groups > 1 ? `, stride ${v.stride}` : "");
  const row = (v) => [
    link(v.name, () => search(v.name)),
    v.type,
    scaled(v.bytes, "B"),
    `${counted(v.groups, "group")} of ${v.groupSize}${spacing(v)}`,
    v.shards > 1 ? counted(v.shards, "shard") : "whole",
    v.remote ? "remote buffer" : "device",
  ];
  fill(
    "variables",
    element("h2", {}, `${counted(variables.length, "variable")}, ${scaled(total, "B")}`),
    element("p", {}, "A size counts one copy for each group of replicas."),
    table(["Name", "Type", "Size", "Replica grouping", "Sharding", "Kept in"], variables.map(row)),
  );
}

function listCosts() {
  const types = Object.entries(program.flopsByType).sort((a, b) => b[1] - a[1]);
  const total = program.graphs[0].flops;
  const flops = (count) => scaled(count * program.replicas, "FLOP");
  const memory = Object.entries(program.memory).map(([use, bytes]) => [use, scaled(bytes, "B")]);
  fill(
    "costs",
    element("h2", {}, `Memory on one device (${program.device}), as XLA plans it`),
    memory.length ? table(["Use", "Size"], memory) : element("p", {}, program.isCompiled ? "XLA gave no figures." : "The program was not compiled."),
    element("h2", {}, `${flops(total)} in a run on ${counted(program.replicas, "replica")}`),
    element("p", {}, "Matmuls, group and layer norms and the four arithmetic ops are counted, through calls and loops but not conditionals."),
    table(["Op", "Work", "Share"], types.map(([type, n]) => [type, flops(n), `${((100 * n) / (total || 1)).toFixed(1)}%`])),
  );
}

function listKernels() {
  const section = (title, heading, key) => {
    const rows = allOps.filter((op) => op[key]).map((op) => [opEntry(op), op[key]]);
    return [element("h2", {}, `${title}: ${rows.length}`), rows.length && table(["Op", heading], rows)];
  };
  if (!program.isCompiled) return fill("kernels", element("p", {}, "The program was not compiled, so no kernels were chosen."));
  fill(
    "kernels",
    section("Products with compressed weights that are not fused", "Reason", "unfused"),
    section("Ops on native kernels", "Kernel", "kernel"),
    element("p", {}, `The kernels' path is ${program.kernelPath}. XLA compiles all other ops.`),
  );
}
