"""Float8 on the host: conversions that agree with the device's bit for bit, and choosing a scale."""

from typing import Any

import ml_dtypes
import numpy as np

from popxl import _float8, dtypes
from popxl._float8_scales import (
    CandidateConfig,
    FpDef,
    calculate_candidate_metric,
    calculate_metric_mse,
    find_exponential_range,
    float8_143_def,
    float8_152_def,
    host_fp8_mse_scale,
    host_fp8_mse_scale_pb,
    ieee_fp16_denorms,
    ieee_fp32_no_denorms,
    log_histogram,
    max_scaling_bias,
    min_scaling_bias,
)
from popxl._host_data import as_array, without_bfloat16

__all__ = [
    "CandidateConfig",
    "FpDef",
    "calculate_candidate_metric",
    "calculate_metric_mse",
    "find_exponential_range",
    "float8_143_def",
    "float8_152_def",
    "host_fp8_mse_scale",
    "host_fp8_mse_scale_pb",
    "host_pow2scale_cast_from_fp8",
    "host_pow2scale_cast_to_fp8",
    "ieee_fp16_denorms",
    "ieee_fp32_no_denorms",
    "log_histogram",
    "max_scaling_bias",
    "min_scaling_bias",
]

_WIDE_FLOATS = (dtypes.float16, dtypes.float32, dtypes.float64)


def _rounded_to_odd(x: np.ndarray) -> np.ndarray:
    """Float64 `x` as float32, with inexact values made odd so that none becomes a tie to round again."""
    nearest = x.astype(np.float32)
    toward_zero = nearest.view(np.uint32) - (abs(nearest) > abs(x))
    return np.asarray(toward_zero | (nearest != x)).view(np.float32)


def host_pow2scale_cast_to_fp8(
    src: Any, dtype: dtypes.dtype | None = None, log2_scale: int = 0, nan_on_overflow: bool = True
) -> np.ndarray:
    """`src * 2 ** log2_scale`, for float data of any shape, rounded once to the nearest even float8.

    Finite values that are too large give NaN or, without `nan_on_overflow`, the largest of their
    sign. Infinities always give NaN. The result has the structured type `dtype.as_numpy()`.
    """
    array, dtype = without_bfloat16(as_array(src)), _float8.checked(dtype)
    if array.dtype not in [wide.as_numpy() for wide in _WIDE_FLOATS]:
        raise RuntimeError(f"Only float16, float32 or float64 data converts to {dtype}, not {array.dtype}.")
    encoding = _float8.ENCODINGS[dtype]
    with np.errstate(all="ignore"):
        scaled = np.asarray(
            np.ldexp(array.astype(np.promote_types(array.dtype, np.float32)), int(log2_scale))
        )
        if not nan_on_overflow:
            largest = float(ml_dtypes.finfo(encoding).max)
            np.clip(scaled, -largest, largest, out=scaled, where=np.isfinite(array))
        narrowed = _rounded_to_odd(scaled) if scaled.dtype == np.float64 else scaled
        return narrowed.astype(encoding, order="C").view(dtype.as_numpy())


def host_pow2scale_cast_from_fp8(
    src: Any, dtype: dtypes.dtype | None = None, log2_scale: int = 0
) -> np.ndarray:
    """`src * 2 ** log2_scale` as float16, float32 or float64, for float8 data of any shape.

    It multiplies, as the cast to float8 does, so a round trip negates the scale.
    """
    array = as_array(src)
    source = next((d for d in _float8.ENCODINGS if d.as_numpy() == array.dtype), None)
    if source is None:
        raise RuntimeError(f"`src` must be float8, as from host_pow2scale_cast_to_fp8, not {array.dtype}.")
    if dtype is None or dtype not in _WIDE_FLOATS:
        raise RuntimeError(f"`dtype` must be popxl.float16, popxl.float32 or popxl.float64, not {dtype}.")
    with np.errstate(over="ignore", under="ignore"):
        table = np.ldexp(_float8.values(source).astype(np.float64), int(log2_scale)).astype(dtype.as_numpy())
    return np.asarray(table[array.view(np.uint8)])
