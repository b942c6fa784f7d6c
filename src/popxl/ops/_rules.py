"""The rules that many ops share, for the shapes of their results and for their arguments."""

from collections.abc import Callable, Collection, Iterable
from numbers import Real
from typing import Any

import numpy as np

from popxl import dtypes
from popxl._ir.checks import check_membership, check_placement
from popxl._ir.context import CONTEXT
from popxl._ir.primitive import Primitive
from popxl._ir.spec import Shape, TensorSpec
from popxl._ir.tensor import Tensor
from popxl.errors import popart_exception


def like_input(t: Tensor, *_: Any, **__: Any) -> TensorSpec:
    """The shape, dtype and meta shape of the first input."""
    return t.spec


def broadcast_shape(*shapes: Shape) -> Shape:
    """The shape that NumPy would broadcast these to."""
    if len(set(shapes)) == 1:
        return shapes[0]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise popart_exception(f"The shapes {' and '.join(map(str, shapes))} do not broadcast.") from None


def common_dtype(*ts: Tensor) -> dtypes.dtype:
    """The dtype that all of `ts` must have."""
    if any(t.dtype is not ts[0].dtype for t in ts):
        found = " and ".join(t.dtype.name for t in ts)
        raise popart_exception(f"The operands must have one dtype, not {found}. Convert with ops.cast.")
    return ts[0].dtype


def broadcast(*ts: Tensor, **_: Any) -> TensorSpec:
    """The result of arithmetic on tensors of one dtype. It is a shard if any of them is."""
    first, last = ts[0], ts[-1]
    if len(ts) <= 2 and first._shape == last._shape and first._dtype is last._dtype and not last._meta_shape:
        return first.spec
    meta_shapes = {t.meta_shape for t in ts if t.meta_shape}
    if len(meta_shapes) > 1:
        raise popart_exception(f"The operands are shards of different shapes, {sorted(meta_shapes)}.")
    return TensorSpec(broadcast_shape(*(t.shape for t in ts)), common_dtype(*ts), next(iter(meta_shapes), ()))


def checked_axis(axis: int, rank: int) -> int:
    """`axis` counted from the start."""
    if not -rank <= axis < rank:
        raise popart_exception(f"Axis {axis} is out of range for rank {rank}.")
    return int(axis) % rank


def elementwise(name: str, lower: Callable[..., Any], **fields: Any) -> Primitive:
    """A primitive that maps broadcast inputs of one dtype to that dtype, rounding float16 once."""
    return Primitive(name, broadcast, lower, widen=True, **fields)


def required_tensor(t: Any, parameter: str = "t") -> Tensor:
    """`t`, for a function that must look at it before applying a primitive."""
    if not isinstance(t, Tensor):
        raise TypeError(f"`{parameter}` must be a popxl.Tensor, not {type(t).__name__}.")
    return t


def check_operands(**operands: Tensor) -> None:
    """The checks that a primitive makes, for tensors that do not reach one as they are."""
    check_membership(CONTEXT.graph, operands.items())
    if CONTEXT.checks_placement:
        check_placement(operands.items())


def check_choice(
    parameter: str, value: object, choices: Collection[str], error: type[Exception] = ValueError
) -> None:
    """Require an argument that names a mode to be one of `choices`."""
    if value not in choices:
        raise error(f"`{parameter}` must be one of {tuple(choices)}, not {value!r}.")


def memory_hint(proportion: float | None) -> float | None:
    """An `available_memory_proportion` as it is recorded."""
    if proportion is not None and not isinstance(proportion, Real):
        raise TypeError(f"An available memory proportion must be a number or None, not {proportion!r}.")
    return None if proportion is None else float(proportion)


def with_extent(shape: Shape, axis: int, *extents: int) -> Shape:
    """`shape` with `extents` in place of its entry at the non-negative `axis`."""
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def listed(values: Any) -> list[Any]:
    """The items of an argument that may be one value or several."""
    is_collection = isinstance(values, Iterable) and getattr(values, "ndim", 1) > 0
    return list(values) if is_collection else [values]
