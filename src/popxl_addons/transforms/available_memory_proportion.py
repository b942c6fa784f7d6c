"""Recording how much of each IPU's memory its products may use. It changes no result."""

from collections.abc import Sequence

import popxl
from popxl.extend import graphs_of, ops_of

__all__ = ["set_available_memory_proportion_by_ipu", "set_graph_available_memory_proportion_by_ipu"]


def _record(graphs: Sequence[popxl.Graph], proportions: Sequence[float]) -> None:
    if len(proportions) == 0:
        raise ValueError("At least one memory proportion is needed.")
    by_ipu: dict[int | None, float] = dict(enumerate(proportions))
    for op in (op for graph in graphs for op in ops_of(graph)):
        proportion = by_ipu.get(op.placement.ipu, proportions[0])
        if op.primitive.name == "MatMul":
            op.hints["available_memory_proportion"] = proportion
        elif op.primitive.name.startswith("Conv"):
            op.hints["available_memory_proportions"] = [proportion]


def set_available_memory_proportion_by_ipu(ir: popxl.Ir, proportions: Sequence[float]) -> None:
    """Give each matmul and convolution of `ir` on IPU k `proportions[k]`, or the first if k has none."""
    _record(graphs_of(ir.main_graph), proportions)


def set_graph_available_memory_proportion_by_ipu(graph: popxl.Graph, proportions: Sequence[float]) -> None:
    """`set_available_memory_proportion_by_ipu` for `graph` and all the graphs that it calls."""
    graphs = [graph]
    for caller in graphs:
        graphs += [callee for callee in caller.called_graphs if callee not in graphs]
    _record(graphs, proportions)
