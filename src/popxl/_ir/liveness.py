"""Which ops can affect what a run returns, keeps or prints."""

from collections import defaultdict
from collections.abc import Sequence

from popxl._ir.aliasing import aliased_inputs
from popxl._ir.effects import Effects
from popxl._ir.graph import Graph
from popxl._ir.op import Op
from popxl._ir.tensor import Tensor


def live_ops(graphs: Sequence[Graph], effects: Effects) -> set[Op]:
    """The ops that matter at some call of their graph. When in doubt, an op counts as live.

    `graphs` each come after those that they call, so the main graph is the last.
    """
    # The tensors of each graph whose last value is wanted when it returns.
    wanted: dict[Graph, set[Tensor]] = defaultdict(set)
    wanted[graphs[-1]].update(v._resident for v in graphs[-1].variables if v._resident is not None)
    live = set()
    for graph in reversed(graphs):
        owners = _Owners(graph)
        read = {owner for t in wanted[graph] for owner in owners[t]}
        for op in reversed(graph._ops):
            used = [not read.isdisjoint(owners[t]) for t in op.outputs]
            changed = [op.inputs[index] for index in effects.modified(op)]
            if not (
                any(used)
                or any(not read.isdisjoint(owners[t]) for t in changed)
                or any(slot.writable for slot in effects.op_slots(op))
            ):
                continue
            live.add(op)
            read.update(owner for t in op.inputs for owner in owners[t])
            for callee in op.graphs:
                wanted[callee].update(_wanted_by(op, callee, used))
    return live


def _wanted_by(site: Op, callee: Graph, used: list[bool]) -> list[Tensor]:
    if not site.primitive.mirrors_outputs:
        # A loop carries its results round, and its wrapper's inputs too. A conditional may reorder results.
        return callee._outputs + (callee._inputs if callee._is_loop_wrapper else [])
    outputs = [t for t, is_used in zip(callee._outputs, used, strict=False) if is_used]
    return outputs + [callee._inputs[index] for index in site.marked]


class _Owners(dict[Tensor, frozenset[Tensor]]):
    """For each tensor of a graph, those that own its storage."""

    def __init__(self, graph: Graph) -> None:
        for op in graph._ops:
            if op.outputs and (sources := aliased_inputs(op.output)):
                self[op.output] = frozenset().union(*(self[source] for source in sources))

    def __missing__(self, tensor: Tensor) -> frozenset[Tensor]:
        return frozenset((tensor,))
