"""The checks on operands that every op shares."""

from collections.abc import Iterable
from typing import Any

from popxl._ir.context import Placement
from popxl._ir.graph import Graph
from popxl._ir.tensor import Tensor


def are_plainly_fit(graph: Graph, operands: Iterable[Any], placement: Placement | None) -> bool:
    """Whether the checks below would pass, in the usual case: all are of `graph`, and made at `placement`."""
    for operand in operands:
        if not isinstance(operand, Tensor) or operand._graph is not graph:
            return False
        # An input takes its placement from the calls of its graph.
        is_passed = operand._producer is None and graph._call_sites
        if placement and (is_passed or operand._placement != placement):
            return False
    return True


def check_membership(graph: Graph, operands: Iterable[tuple[str, Any]]) -> None:
    """Require each labelled operand to be a Tensor of `graph`."""
    for label, operand in operands:
        if not isinstance(operand, Tensor):
            raise TypeError(
                f"{label} must be a popxl.Tensor, not {type(operand).__name__}. "
                "popxl.constant makes a tensor of host data."
            )
        if operand._graph is not graph:
            raise ValueError(
                f"{label}: {operand} is not in the graph {graph}. Pass it in as an input of that graph."
            )


def check_placement(operands: Iterable[tuple[str, Tensor]]) -> None:
    """Require the labelled operands whose placement is known to share it."""
    first: tuple[str, Placement] | None = None
    for label, operand in operands:
        placement = operand._find_placement()
        if placement is None or placement.ipu is None or not placement.binding:
            continue
        first = first or (label, placement)
        if placement.ipu != first[1].ipu:
            raise ValueError(
                f"{first[0]} and {label} are on different IPUs, {first[1].ipu} and {placement.ipu}. "
                "Move one with ops.ipu_copy."
            )
        if placement.tile_set != first[1].tile_set:
            raise ValueError(
                f"{first[0]} and {label} are on different tile sets, {first[1].tile_set} and "
                f"{placement.tile_set}. Move one with ops.io_tile_copy."
            )
