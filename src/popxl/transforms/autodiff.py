"""Automatic differentiation, from a graph to a graph."""

from collections.abc import Iterable, Mapping
from typing import Literal, overload

from popxl._ir.effects import Effects
from popxl._ir.graph import Graph
from popxl._ir.tensor import Tensor
from popxl._logging import log
from popxl.errors import popart_exception
from popxl.transforms._backward import differentiate
from popxl.transforms.grad_info import ExpectedConnection, ExpectedConnectionType, GradGraphInfo

__all__ = ["ExpectedConnection", "ExpectedConnectionType", "GradGraphInfo", "autodiff"]


@overload
def autodiff(
    graph: Graph,
    grads_provided: Iterable[Tensor] | None = None,
    grads_required: Iterable[Tensor] | None = None,
    called_graphs_grad_info: Mapping[Graph, GradGraphInfo] | None = None,
    return_all_grad_graphs: Literal[False] = False,
) -> GradGraphInfo: ...
@overload
def autodiff(
    graph: Graph,
    grads_provided: Iterable[Tensor] | None = None,
    grads_required: Iterable[Tensor] | None = None,
    called_graphs_grad_info: Mapping[Graph, GradGraphInfo] | None = None,
    *,
    return_all_grad_graphs: Literal[True],
) -> dict[Graph, GradGraphInfo]: ...
def autodiff(
    graph: Graph,
    grads_provided: Iterable[Tensor] | None = None,
    grads_required: Iterable[Tensor] | None = None,
    called_graphs_grad_info: Mapping[Graph, GradGraphInfo] | None = None,
    return_all_grad_graphs: bool = False,
) -> GradGraphInfo | dict[Graph, GradGraphInfo]:
    """Build a graph that maps the gradients of `grads_provided` to those of `grads_required`.

    The defaults are all the outputs and all the inputs, and each gradient has its tensor's shape.
    The new graph takes the provided gradients, then the forward values that it needs, which
    `GradGraphInfo.inputs_dict` supplies. Intermediates among those become further outputs of
    `graph`, and of the calls of it that exist.

    Called graphs are differentiated too, except those whose gradients are in
    `called_graphs_grad_info`. `return_all_grad_graphs` returns the gradients of them all.
    """
    provided = list(graph.outputs if grads_provided is None else grads_provided)
    required = list(graph.inputs if grads_required is None else grads_required)
    if not required:
        raise popart_exception(f"No gradient of {graph} is required, so there is nothing to differentiate.")
    for t in provided + required:
        if t not in graph:
            raise popart_exception(f"{t} is not in {graph}, the graph being differentiated.")
    outputs = set(graph.outputs)
    for t in provided:
        if t not in outputs:
            log("WARN", f"A gradient is provided for {t}, which is not an output of {graph}.")

    infos = dict(called_graphs_grad_info or {})
    for callee in _callees_to_differentiate(graph, infos):
        infos[callee] = differentiate(callee, callee.outputs, None, infos)
    infos[graph] = differentiate(graph, provided, required, infos)
    return infos if return_all_grad_graphs else infos[graph]


def _callees_to_differentiate(graph: Graph, supplied: Mapping[Graph, GradGraphInfo]) -> list[Graph]:
    """The called graphs, innermost first. All are checked before any is changed."""
    reachable = graph._reachable()
    wanted = {graph}
    effects = Effects()
    for caller in reversed(reachable):
        for op in caller._ops if caller in wanted else ():
            if op.marked or effects.modified(op):
                raise popart_exception(
                    f"The graph {caller.id} contains a modifying op, and autodiff cannot pass "
                    f"inplace modifying ops. Use the form that makes a copy.\n{op.describe()}"
                )
            for callee in op.graphs if op.primitive.grad else ():
                if callee in supplied:
                    continue
                if callee._needs_supplied_gradient:
                    raise popart_exception(
                        f"{callee} has been marked as unsafe to autodiff, as it has a gradient of its own. "
                        "Pass that in `called_graphs_grad_info`."
                    )
                wanted.add(callee)
    return [callee for callee in reachable[:-1] if callee in wanted]
