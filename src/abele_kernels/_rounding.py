"""The inner loop of quantising, on NumPy's arrays."""

import ctypes

import numpy as np

from abele_kernels import _native
from abele_kernels._selection import cpu_kernel

# These three, and `_Group`, are as in csrc/quantize/routines.h.
_ROW_MULTIPLE, _AT_ONCE, _MOST_LEVELS = 16, 4, 256
_ALIGNMENT = 64


class _Group(ctypes.Structure):
    _fields_ = (("sizes", ctypes.c_int64 * 4), ("arrays", ctypes.c_void_p * 9))


def round_group(
    targets: np.ndarray,
    feed: np.ndarray,
    costs: np.ndarray,
    levels: np.ndarray,
    scales: np.ndarray,
    offsets: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Round some columns of a matrix in order, with the best of several scales and offsets for each row.

    Column `j` takes the value `level * scale + offset` that is nearest to `targets[j] - feed[j, :j] @
    values[:j]`, and missing that by `r` costs `costs[j] * r * r`.

    Args:
        targets: `(columns, rows)`, where the rows are a multiple of 16.
        feed: `(columns, columns)`.
        costs: `(columns,)`.
        levels: Up to 256, ascending.
        scales: `(candidates, rows)`.
        offsets: `(candidates, rows)`.

    Returns:
        The candidate `(rows,)` that costs each row least, and with it the index of each level and each
        value, both `(columns, rows)`.
    """
    given = [np.ascontiguousarray(x, np.float32) for x in (targets, feed, costs, levels, scales, offsets)]
    (columns, rows), candidates, count = targets.shape, len(scales), len(levels)
    shapes = [(columns, rows), (columns, columns), (columns,), (count,), *[(candidates, rows)] * 2]
    if [x.shape for x in given] != shapes or rows % _ROW_MULTIPLE or not candidates:
        raise ValueError(f"The operands' shapes do not fit together: {[x.shape for x in given]}.")
    if not 0 < count <= _MOST_LEVELS:
        raise ValueError(f"There must be from 1 to {_MOST_LEVELS} levels, not {count}.")
    results = np.empty(rows, np.int32), np.empty(targets.shape, np.int32), np.empty(targets.shape, np.float32)
    work = np.empty(columns * _AT_ONCE * _ROW_MULTIPLE + _ALIGNMENT, np.float32)
    group = _Group((columns, rows, candidates, count), tuple(x.ctypes.data for x in (*given, *results)))
    aligned = ctypes.c_void_p(work.ctypes.data + -work.ctypes.data % _ALIGNMENT)
    _native.host_function("abele_round_group")(cpu_kernel().encode(), ctypes.byref(group), aligned)
    return results
