"""The two float8 formats, for the host and the device alike."""

from typing import Any

import ml_dtypes
import numpy as np

from popxl import dtypes

# The types that have the same encodings, and round to nearest even with overflow to NaN.
ENCODINGS: dict[dtypes.dtype, Any] = {
    dtypes.float8_143: ml_dtypes.float8_e4m3fnuz,
    dtypes.float8_152: ml_dtypes.float8_e5m2fnuz,
}


def checked(dtype: dtypes.dtype | None) -> dtypes.dtype:
    """`dtype`, which a function on the host needs to be float8."""
    if dtype is None or dtype not in ENCODINGS:
        raise RuntimeError(f"`dtype` must be popxl.float8_143 or popxl.float8_152, not {dtype}.")
    return dtype


def values(dtype: dtypes.dtype) -> np.ndarray:
    """The float32 value of each of the 256 codes. One table gives host and device the same NaN."""
    table = np.arange(256, dtype=np.uint8).view(ENCODINGS[dtype]).astype(np.float32)
    table[0x80] = np.nan
    return table


def decode(codes: np.ndarray, dtype: dtypes.dtype) -> np.ndarray:
    """The float32 values of uint8 `codes`."""
    return np.asarray(values(dtype)[codes])
