"""PopXL's autodiff, with the tidying of gradient graphs that the addons do after it."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import popxl
from popxl import extend
from popxl.transforms import GradGraphInfo


def plain_graph(graph: Any) -> popxl.Graph:
    """The graph itself, given a graph, a `GraphWithNamedArgs` or a `BoundGraph`."""
    plain = getattr(graph, "graph", graph)
    if not isinstance(plain, popxl.Graph):
        raise TypeError(f"A graph is needed, not {type(graph).__name__}.")
    return plain


def plain_grad_infos(pairs: Mapping[Any, Any] | None) -> dict[popxl.Graph, GradGraphInfo]:
    """Forward graphs with their gradients, from either in any of their wrappers."""
    return {
        plain_graph(forward): gradient if isinstance(gradient, GradGraphInfo) else gradient.grad_graph_info
        for forward, gradient in (pairs or {}).items()
    }


def differentiate(
    graph: Any,
    grads_provided: Iterable[popxl.Tensor] | None,
    grads_required: Iterable[popxl.Tensor] | None,
    called_graphs_grad_info: Mapping[Any, Any] | None,
) -> GradGraphInfo:
    """The gradient of a graph or its wrapper. The gradients supplied override those that it carries."""
    supplied = plain_grad_infos(getattr(graph, "called_graphs_grad_info", None))
    supplied |= plain_grad_infos(called_graphs_grad_info)
    forward = plain_graph(graph)
    infos = popxl.transforms.autodiff(
        forward, grads_provided, grads_required, supplied, return_all_grad_graphs=True
    )
    for info in infos.values():
        extend.apply_patterns(info.graph)
        _label_reusable_operands(info.graph)
    return infos[forward]


def _label_reusable_operands(graph: popxl.Graph) -> None:
    """Give its in-place type to each product that is the last use of an operand like its result.

    Only introspection sees this. XLA reuses dead buffers by itself, so the op still overwrites nothing.
    """
    live = set(graph.outputs) | set(filter(extend.is_by_ref, graph.inputs)) | set(graph.constants)
    for op in reversed(extend.ops_of(graph)):
        if op.primitive.name == "Mul":
            for side, operand in zip(("Lhs", "Rhs"), op.inputs, strict=True):
                if operand not in live and operand.shape == op.output.shape:
                    op.primitive = replace(op.primitive, name=f"Mul{side}Inplace")
                    break
        live.update(op.inputs)
