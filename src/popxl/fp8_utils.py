"""Float8 on the host: conversions that agree with the device's bit for bit, and choosing a scale."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from popxl import _float8, dtypes
from popxl._host_data import as_array

__all__ = [
    "CandidateConfig",
    "calculate_candidate_metric",
    "calculate_metric_mse",
    "find_exponential_range",
    "host_fp8_mse_scale",
    "host_fp8_mse_scale_pb",
    "host_pow2scale_cast_from_fp8",
    "host_pow2scale_cast_to_fp8",
    "log_histogram",
]

_WIDE_FLOATS = (dtypes.float16, dtypes.float32, dtypes.float64)
_BIASES = np.arange(-31, 32)


def _check_float8(dtype: dtypes.dtype | None) -> dtypes.dtype:
    if dtype not in _float8.ENCODINGS:
        raise RuntimeError(f"`dtype` must be popxl.float8_143 or popxl.float8_152, not {dtype}.")
    assert dtype is not None
    return dtype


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
    array, dtype = as_array(src), _check_float8(dtype)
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


def _finfo(dtype: dtypes.dtype) -> Any:
    return ml_dtypes.finfo(_float8.ENCODINGS.get(dtype, dtype.as_numpy()))


def _exponents(x: Any) -> np.ndarray:
    return np.frexp(x)[1] - 1


def find_exponential_range(fp_def: dtypes.dtype) -> tuple[int, int]:
    """`floor(log2(x))` of the least and of the greatest positive value of a floating-point dtype."""
    info = _finfo(fp_def)
    return int(_exponents(float(info.smallest_subnormal))), int(_exponents(float(info.max)))


def log_histogram(src: np.ndarray, ftype: dtypes.dtype) -> tuple[np.ndarray, np.ndarray]:
    """The fraction of `src` at each value of `floor(log2(|x|))` that `ftype` has, and those values.

    Both are vectors. Zeros, infinities and NaN fall in no bin.
    """
    least, greatest = find_exponential_range(ftype)
    exponents = _exponents(src[np.isfinite(src) & (src != 0)])
    counts = np.bincount(exponents - least, minlength=greatest - least + 1)
    return counts / max(src.size, 1), np.arange(least, greatest + 1)


@dataclass
class CandidateConfig:
    """A conversion whose cost is to be estimated.

    Attributes:
        format: A name for it.
        src_ftype, dest_ftype: The popxl dtypes that it converts from and to.
        src_type: The NumPy type of the data.
    """

    format: str
    src_ftype: dtypes.dtype
    dest_ftype: dtypes.dtype
    src_type: np.dtype


def calculate_metric_mse(
    histogram: np.ndarray,
    limits: np.ndarray,
    src_bias_starting_indices: np.ndarray,
    candidate: CandidateConfig,
) -> np.ndarray:
    """The estimated squared error for each bin of a `log_histogram` at which the target's range might start.

    Values within that range lose their last mantissa bits, and the others are lost whole.
    """
    least, greatest = find_exponential_range(candidate.dest_ftype)
    offsets = np.arange(len(limits)) - np.asarray(src_bias_starting_indices)[:, None]
    lost_bits = int(_finfo(candidate.src_ftype).nmant - _finfo(candidate.dest_ftype).nmant)
    weights = np.where((offsets >= 0) & (offsets <= greatest - least), 4.0**-lost_bits, 1.0)
    return (histogram * 4.0**limits * weights).sum(1)


def calculate_candidate_metric(
    hist_norm: np.ndarray, limits: np.ndarray, candidate: CandidateConfig, metric_type: str | None = None
) -> tuple[float, int]:
    """The least cost for a `log_histogram`, and the middle of the log2 scales in [-31, 31] that have it.

    The only `metric_type` is `"mse"`.
    """
    if metric_type not in (None, "mse"):
        raise ValueError(f"The only metric is 'mse', not {metric_type!r}.")
    starts = find_exponential_range(candidate.dest_ftype)[0] + _BIASES - limits[0]
    costs = calculate_metric_mse(hist_norm, limits, starts, candidate)
    cheapest = _BIASES[costs == costs.min()]
    return float(costs.min()), -int(cheapest[len(cheapest) // 2])


def host_fp8_mse_scale(src: np.ndarray, dtype: dtypes.dtype | None = None) -> tuple[float, int]:
    """`(cost, log2_scale)`: the scale for casting float16 or float32 data of any shape with least error.

    Any `dtype` but `float8_152` means `float8_143`.
    """
    array = as_array(src)
    if array.dtype not in (np.float16, np.float32):
        raise RuntimeError(f"A scale is chosen only for float16 or float32 data, not for {array.dtype}.")
    source = dtypes.dtype.as_dtype(array)
    target = dtypes.float8_152 if dtype is dtypes.float8_152 else dtypes.float8_143
    candidate = CandidateConfig(target.name, source, target, array.dtype)
    return calculate_candidate_metric(*log_histogram(array, source), candidate)


def host_fp8_mse_scale_pb(src: Any, dtype: dtypes.dtype | None = None) -> int:
    """Only the scale of `host_fp8_mse_scale`, for float data of any shape and a float8 `dtype`."""
    array = as_array(src)
    return host_fp8_mse_scale(
        array.astype(np.float32) if array.dtype == np.float64 else array, _check_float8(dtype)
    )[1]
