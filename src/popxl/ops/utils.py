"""Checks and conversions for programs that define ops of their own."""

from collections.abc import Iterable
from typing import Any

from popxl import dtypes
from popxl._ir.checks import check_membership, check_placement
from popxl._ir.graph import Graph
from popxl._ir.tensor import Tensor
from popxl.ops._optionals import OptionalDataType, OptionalFloat, OptionalInt, OptionalInt64Vector
from popxl.ops._rules import required_tensor
from popxl.ops.copies import cast

__all__ = [
    "cast_if_needed",
    "check_in_graph",
    "check_tensor_ipu_and_tile_set",
    "convert_optional_dtype",
    "convert_optional_float",
    "convert_optional_int",
    "convert_optional_int64_list",
    "handle_negative_axis",
]


def _refuse_positional(function: str, positional: tuple[Any, ...]) -> None:
    if positional:
        raise Exception(f"{function} takes tensors by keyword only, so that its errors can name them.")


def check_in_graph(graph: Graph, *positional: Any, **tensors: Tensor) -> None:
    """Raise `TypeError` for a keyword that is no Tensor, and `ValueError` for one outside `graph`."""
    _refuse_positional("check_in_graph", positional)
    check_membership(graph, tensors.items())


def check_tensor_ipu_and_tile_set(*positional: Any, **tensors: Tensor) -> None:
    """Raise `ValueError` if two of `tensors` are known to be on different IPUs or tile sets."""
    _refuse_positional("check_tensor_ipu_and_tile_set", positional)
    check_placement((name, required_tensor(t, name)) for name, t in tensors.items())


def cast_if_needed(t: Tensor, data_type: dtypes.dtype) -> Tensor:
    """`t` itself if it has `data_type`, otherwise a converted copy of the same shape."""
    return t if required_tensor(t).dtype is data_type else cast(t, data_type)


def handle_negative_axis(t: Tensor, axis: int) -> int:
    """`axis` of `t` counted from the start. Its range is not checked."""
    return axis + t.rank if axis < 0 else axis


def convert_optional_float(v: float | None) -> OptionalFloat:
    """`v` as a `popart._internal.ir.OptionalFloat`, which is empty for None."""
    return OptionalFloat(v)


def convert_optional_int(v: int | None) -> OptionalInt:
    """`v` as a `popart._internal.ir.OptionalInt`, which is empty for None."""
    return OptionalInt(v)


def convert_optional_dtype(dt: dtypes.dtype | None) -> OptionalDataType:
    """`dt` as a `popart._internal.ir.OptionalDataType`, which is empty for None."""
    return OptionalDataType(dt)


def convert_optional_int64_list(v: Iterable[int] | None) -> OptionalInt64Vector:
    """`v` as a `popart._internal.ir.OptionalInt64Vector`, which is empty for None."""
    return OptionalInt64Vector(None if v is None else list(v))
