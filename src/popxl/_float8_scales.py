"""Choosing, on the host, the scale at which data loses least in a cast to float8."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from popxl import _float8, dtypes
from popxl._host_data import as_array

_BIASES = np.arange(-31, 32)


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
        array.astype(np.float32) if array.dtype == np.float64 else array, _float8.checked(dtype)
    )[1]
