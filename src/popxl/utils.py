"""Conversion of host data, and text tables."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from popxl import dtypes
from popxl._devices import DeviceInfo, describe_device
from popxl._host_data import as_array, narrowed
from popxl._memory import readable, require_memory
from popxl.dtypes import np_dtype_float8_143, np_dtype_float8_152
from popxl.fp8_utils import host_pow2scale_cast_to_fp8

__all__ = [
    "downcast_np_dtypes",
    "host_pow2scale_cast_to_fp8",
    "np_dtype_float8_143",
    "np_dtype_float8_152",
    "readable",
    "table_to_string",
    "to_numpy",
]

# A run's inputs are converted here too, and checking smaller ones would slow it.
_CHECKED_ELEMENTS = 2**26

downcast_np_dtypes: dict[np.dtype, np.dtype] = {
    np.dtype(np.int64): np.dtype(np.int32),
    np.dtype(np.uint64): np.dtype(np.uint32),
    np.dtype(np.float64): np.dtype(np.float32),
}


def to_numpy(
    x: Any,
    dtype: dtypes.dtype | None = None,
    downcast: bool = True,
    copy: bool = True,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> np.ndarray:
    """Convert an array, torch tensor, list or scalar to a C-ordered NumPy array of the same shape.

    Without `dtype`, `downcast` narrows the 64-bit types to 32 bits. With a float8 `dtype`, floats
    are multiplied by `2 ** log2_scale` and encoded. A `np.memmap` is never converted. With
    `copy=False` the result shares memory with `x` wherever no conversion is needed. A value that the
    new type cannot hold raises `ValueError`.
    """
    to_float8 = dtype is not None and dtype.is_float8
    if not to_float8 and (log2_scale is not None or nan_on_overflow is not None):
        raise RuntimeError(f"log2_scale and nan_on_overflow apply only to a float8 dtype, not to {dtype}.")
    if isinstance(x, np.memmap):
        _check_memmap(x, dtype)
        return np.array(x) if copy else x
    array = as_array(x)
    if dtype is None:
        target = downcast_np_dtypes.get(array.dtype, array.dtype) if downcast else array.dtype
    else:
        target = dtype.as_numpy()
    if array.size >= _CHECKED_ELEMENTS and (copy or array.dtype != target or not array.flags.c_contiguous):
        require_memory(array.size * np.dtype(target).itemsize, f"A copy of an array of shape {array.shape}")
    if to_float8 and array.dtype != target:
        if array.dtype.kind != "f" and array.dtype != dtypes.bfloat16.as_numpy():
            raise TypeError(f"Only float16, float32 or float64 data converts to {dtype}, not {array.dtype}.")
        array = host_pow2scale_cast_to_fp8(array, dtype, log2_scale or 0, nan_on_overflow in (None, True))
    return narrowed(array, np.dtype(target), copy, is_requested=dtype is not None)


def _check_memmap(array: np.memmap, dtype: dtypes.dtype | None) -> None:
    if dtype is not None and dtype.as_numpy() != array.dtype:
        fault = f"the `dtype` parameter ({dtype}) must match the array's ({array.dtype})"
    elif not (array.flags.c_contiguous and array.flags.aligned):
        fault = "it must already be in C-ordered, aligned form"
    elif array.dtype in downcast_np_dtypes:
        fault = f"the dtype {dtype} is not supported, as it requires downcasting from {array.dtype}"
    else:
        return
    raise ValueError(f"When passing a memory-mapped NumPy array, {fault}.")


def _to_device_info(device_type: str, num_ipus: int = 1) -> DeviceInfo:
    return describe_device(device_type, num_ipus)


def table_to_string(rows: Sequence[Sequence[Any]], delimiter: str = " | ", header: bool = True) -> str:
    """Lay rows out in left-justified columns, with a rule under the first if it is a `header`."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [delimiter.join(map(str.ljust, row, widths)) for row in cells]
    if header and len(lines) > 1:
        lines.insert(1, "-" * (len(lines[0]) + 1))
    return "".join(f"{line}\n" for line in lines)
