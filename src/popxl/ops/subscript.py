"""What `t[key]` and `t.diag()` are made of."""

from typing import Any

import numpy as np

from popxl import dtypes
from popxl._host_data import as_array
from popxl._ir.locating import located
from popxl._ir.tensor import Tensor
from popxl.ops import slices
from popxl.ops.indexing import gather
from popxl.ops.logic import kept_where
from popxl.ops.shapes import flatten, squeeze

__all__ = ["diagonal", "getitem"]


@located
def getitem(t: Tensor, key: Any) -> Tensor:
    """A copy of part of `t`: by ints and slices as in NumPy, rows by integers, or masked by bools."""
    if isinstance(key, tuple):
        return _basic(t, key)
    if isinstance(key, slice) or _is_int(key):
        return _basic(t, (key,))
    selector = key if isinstance(key, Tensor) else _as_constant(t, key)
    if selector.dtype is dtypes.bool:
        return kept_where(selector, t)
    if selector.dtype.is_int:
        return gather(t, selector)
    raise _unsupported(key)


@located
def diagonal(t: Tensor) -> Tensor:
    """The diagonal of the matrix `t`, of shape `(min(rows, columns),)`."""
    if t.rank != 2:
        raise ValueError(f"Only a matrix has a diagonal, and {t} has rank {t.rank}.")
    step = t.shape[1] + 1
    return slices.slice(flatten(t), 0, min(t.shape) * step, step)


def _is_int(key: Any) -> bool:
    return isinstance(key, int | np.integer) and not isinstance(key, bool)


def _unsupported(key: Any) -> TypeError:
    return TypeError(
        "A tensor can be indexed by an int, a slice, a tuple of those, or one tensor, array or list of "
        f"integers or bools, but not by {key!r}."
    )


def _as_constant(t: Tensor, key: Any) -> Tensor:
    array = as_array(key)
    if isinstance(key, bool) or array.dtype.kind not in "biu":
        raise _unsupported(key)
    return t._ensure_tensor(array, dtypes.bool if array.dtype.kind == "b" else dtypes.int32)


def _basic(t: Tensor, keys: tuple[Any, ...]) -> Tensor:
    if not all(isinstance(key, slice) or _is_int(key) for key in keys):
        raise _unsupported(keys)
    if len(keys) > t.rank:
        raise IndexError(f"There are {len(keys)} indices for {t}, which has rank {t.rank}.")
    cuts = [key if isinstance(key, slice) else _one_entry(t, axis, key) for axis, key in enumerate(keys)]
    part = slices.slice(t, [c.start for c in cuts], [c.stop for c in cuts], [c.step for c in cuts])
    dropped = [axis for axis, key in enumerate(keys) if _is_int(key)]
    return squeeze(part, dropped) if dropped else part


def _one_entry(t: Tensor, axis: int, index: int) -> slice:
    extent = t.shape[axis]
    if not -extent <= index < extent:
        raise IndexError(f"Index {index} is out of range for axis {axis} of {t}.")
    start = int(index) % extent
    return slice(start, start + 1)
