"""Passing a tensor down through calls and loops that already exist."""

from collections.abc import Iterable, Sequence
from graphlib import TopologicalSorter

import popxl
from popxl import Graph, Tensor
from popxl.extend import Op, call_sites, graph_of, operands_of, ops_of, pass_operand

__all__ = [
    "called_graph_paths",
    "connect_call_op",
    "connect_loop_op",
    "connect_tensor_to_ops_on_path",
    "is_subgraph",
    "route_tensor_into_graph",
]


def _sites_between(parent: Graph, subgraph: Graph) -> dict[Graph, list[Op]]:
    """Each graph on a path from `parent` to `subgraph`, callers first, with its call sites on those paths."""
    callers: dict[Graph, list[Graph]] = {}
    pending = [subgraph]
    while pending:
        graph = pending.pop()
        if graph not in callers:
            callers[graph] = [] if graph is parent else [site.graph for site in call_sites(graph)]
            pending += callers[graph]
    sites: dict[Graph, list[Op]] = {}
    for graph in TopologicalSorter(callers).static_order():
        on_paths = [site for site in call_sites(graph) if site.graph in sites]
        if on_paths or graph is parent:
            sites[graph] = on_paths
    return sites


def is_subgraph(parent: Graph, subgraph: Graph) -> bool:
    """Whether `subgraph` is `parent`, or is called by it at any depth."""
    return subgraph in _sites_between(parent, subgraph)


def called_graph_paths(parent_graph: Graph, subgraph: Graph) -> list[list[Op]]:
    """Every chain of call sites that leads from `parent_graph` to `subgraph`, outermost site first."""
    paths: dict[Graph, list[list[Op]]] = {}
    for graph, sites in _sites_between(parent_graph, subgraph).items():
        paths[graph] = [[*path, site] for site in sites for path in paths[site.graph]] if sites else [[]]
    return paths.get(subgraph, [])


def _receiving_input(graph: Graph, passed: dict[Op, Tensor], modified: bool) -> Tensor:
    """An input of `graph` that these sites already feed with these tensors alone, or else a new one."""
    sites = [(operands_of(site), tensor) for site, tensor in passed.items()]
    for candidate in graph.inputs:
        if {operands[candidate] is tensor for operands, tensor in sites if candidate in operands} == {True}:
            return candidate
    _, like = sites[0]
    with graph:
        return popxl.graph_input(name=like.name, by_ref=modified, **like.spec)


def connect_call_op(op: Op, tensor: Tensor, input_tensors: dict[Graph, Tensor], modified: bool) -> Tensor:
    """Pass `tensor` at the call `op`, and return the input that receives it.

    `input_tensors` holds that input for each graph that has been connected, and gains the called one.
    """
    callee = op.graphs[0]
    if callee not in input_tensors:
        input_tensors[callee] = _receiving_input(callee, {op: tensor}, modified)
    pass_operand(op, input_tensors[callee], tensor, modified)
    return input_tensors[callee]


def connect_loop_op(op: Op, tensor: Tensor, input_tensors: dict[Graph, Tensor], modified: bool) -> Tensor:
    """As `connect_call_op`, for a loop: returns the input of the repeated graph."""
    return connect_tensor_to_ops_on_path([op, *ops_of(op.graphs[0])], tensor, input_tensors, modified)


def connect_tensor_to_ops_on_path(
    path: Sequence[Op], from_tensor: Tensor, input_tensors: dict[Graph, Tensor], modified: bool
) -> Tensor:
    """Pass `from_tensor` along one of `called_graph_paths`, and return the input that it ends at."""
    tensor = from_tensor
    for op in path:
        tensor = connect_call_op(op, tensor, input_tensors, modified)
    return tensor


def _refuse_conditionals(tensor: Tensor, sites: Iterable[Op]) -> None:
    for site in sites:
        if len(site.graphs) > 1:
            raise ValueError(
                f"{tensor} cannot be routed through a conditional. Pass it to the branch.\n{site.describe()}"
            )


def route_tensor_into_graph(tensor: Tensor, graph: Graph | None = None, modified: bool = False) -> Tensor:
    """The tensor of `graph`, by default the current one, that stands for `tensor` of one of its callers.

    Each graph in between gains an input, unless it has the tensor already, and each call and loop
    gains the operand. With `modified`, in-place changes reach `tensor`.
    """
    graph = popxl.gcg() if graph is None else graph
    home = graph_of(tensor)
    between = _sites_between(home, graph)
    if graph not in between:
        raise ValueError(
            f"{tensor} is not in the graph {graph}, and is not in a known parent graph. "
            f"Call or repeat the graph from {home} first; it may still be empty."
        )
    del between[home]
    _refuse_conditionals(tensor, (site for sites in between.values() for site in sites))

    # Graph by graph, since the number of paths can be exponential in the depth.
    local = {home: tensor}
    for callee, sites in between.items():
        local[callee] = _receiving_input(callee, {site: local[site.graph] for site in sites}, modified)
        for site in sites:
            connect_call_op(site, local[site.graph], local, modified)
    return local[graph]
