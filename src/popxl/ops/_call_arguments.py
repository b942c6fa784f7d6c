"""Matching what a caller passes with the inputs of a graph."""

from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

from popxl._ir.context import CONTEXT
from popxl._ir.graph import Graph
from popxl._ir.tensor import Tensor, Unconnected
from popxl.errors import popart_exception

_TYPE = attrgetter("_shape", "_dtype", "_meta_shape")


def match_arguments(
    graph: Graph,
    positional: Iterable[Any],
    by_input: Mapping[Tensor, Any] | None,
    check: bool,
    role: str = "called",
) -> list[Tensor]:
    """A tensor of the current graph for each input of `graph`; without `check`, some may be `Unconnected`."""
    if not isinstance(graph, Graph):
        raise TypeError(f"The {role} graph must be a popxl.Graph, not {type(graph).__name__}.")
    if graph.ir is not CONTEXT.ir:
        raise ValueError(f"{graph} belongs to another Ir.")
    flat = [item for value in positional for item in (value if _is_collection(value) else [value])]
    if len(flat) > len(graph._inputs):
        raise ValueError(
            f"Too many inputs have been provided: {graph} takes {len(graph._inputs)}, not {len(flat)}."
        )

    given = dict(zip(graph._inputs, flat, strict=False))
    inputs = set(graph._inputs)
    for key, value in (by_input or {}).items():
        if not isinstance(key, Tensor) or key not in graph:
            raise ValueError(f"{key}, a key of the inputs dict, is not in the {role} graph {graph}.")
        if key not in inputs:
            raise popart_exception(f"{key}, a key of the inputs dict, is not an input of {graph}.")
        if key in given:
            raise ValueError(
                f"Graph input tensor is specified twice, by position and in the inputs dict: {key}."
            )
        given[key] = value
    passed = {key: _as_tensor(value, key) for key, value in given.items()}
    if check and len(passed) < len(inputs):
        raise ValueError(
            f"Not enough inputs have been provided to {graph}. "
            f"Missing: {[t.name for t in graph._inputs if t not in passed]}. "
            f"Connected: {[t.name for t in graph._inputs if t in passed]}."
        )
    return [
        passed[t] if t in passed else Unconnected._detached(CONTEXT.graph, t.spec, t.name)
        for t in graph._inputs
    ]


def check_like_inputs(graph: Graph, arguments: Sequence[Tensor]) -> None:
    """Require each argument to have the shape, dtype and meta shape of the input that it fills."""
    for index, (wanted, argument) in enumerate(zip(graph._inputs, arguments, strict=False)):
        if _TYPE(wanted) != _TYPE(argument):
            raise popart_exception(
                f"Input {index} of {graph}, {wanted.name}, is {wanted.spec}, but is given {argument.name}, "
                f"which is {argument.spec}."
            )


def _is_collection(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str) and getattr(value, "ndim", 1) != 0


def _as_tensor(value: Any, graph_input: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        if value._graph is not CONTEXT.graph:
            raise ValueError(
                f"{value}, passed for {graph_input.name}, is not in the current graph {CONTEXT.graph}."
            )
        return value
    refusal = TypeError(f"{value!r}, passed for {graph_input.name}, is neither a Tensor nor data for one.")
    if value is None or isinstance(value, str):
        raise refusal
    try:
        return graph_input._ensure_tensor(value)
    except (TypeError, ValueError) as error:
        raise refusal from error
