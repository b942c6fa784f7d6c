"""Choosing, on the host, the scale at which data loses least in a cast to float8."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from popxl import _float8, dtypes
from popxl._host_data import as_array, without_bfloat16

min_scaling_bias = -31
max_scaling_bias = 31
_BIASES = np.arange(min_scaling_bias, max_scaling_bias + 1)


class FpDef(NamedTuple):
    """A floating-point format. With `has_nans`, the top exponent is kept for NaN and infinity."""

    num_exp_bits: int
    num_mantissa_bits: int
    fix_exponent_bias: int
    include_denorm: bool
    has_nans: bool


ieee_fp32_no_denorms = FpDef(8, 23, 127, False, True)
ieee_fp16_denorms = FpDef(5, 10, 15, True, True)
float8_143_def = FpDef(4, 3, 8, True, False)
float8_152_def = FpDef(5, 2, 16, True, False)


def find_exponential_range(fp_def: FpDef) -> tuple[int, int]:
    """`floor(log2(x))` of the least and of the greatest positive value of a format."""
    least = 1 - fp_def.fix_exponent_bias - (fp_def.num_mantissa_bits if fp_def.include_denorm else 0)
    return least, 2**fp_def.num_exp_bits - 1 - fp_def.has_nans - fp_def.fix_exponent_bias


def log_histogram(src: np.ndarray, ftype: FpDef) -> tuple[np.ndarray, np.ndarray]:
    """The counts of the finite magnitudes of `src` between the powers of two of `ftype`, and those powers.

    There is one more count than there are powers. The first is of all below the least, zeros too.
    """
    least, greatest = find_exponential_range(ftype)
    values = np.asarray(src)[np.isfinite(src)]
    bins = np.where(values == 0, 0, np.frexp(values)[1].clip(least, greatest + 1) - least)
    return np.bincount(bins, minlength=greatest - least + 2), 2.0 ** np.arange(least, greatest + 1)


@dataclass
class CandidateConfig:
    """A conversion whose cost is to be estimated.

    Attributes:
        format: The float8 dtype that it converts to.
        src_ftype, dest_ftype: The formats that it converts from and to.
        src_type: The type of the data.
    """

    format: Any
    src_ftype: FpDef
    dest_ftype: FpDef
    src_type: Any


def calculate_metric_mse(
    histogram: np.ndarray,
    limits: np.ndarray,
    src_bias_starting_indices: np.ndarray,
    candidate: CandidateConfig,
) -> tuple[float, int]:
    """The least estimated squared error for a `log_histogram`, and the middle of the biases that have it.

    `src_bias_starting_indices` says, for each bias from `min_scaling_bias` up, at which of `limits` the
    target's range starts. Values within that range lose their last mantissa bits, and others are lost whole.
    """
    least, greatest = find_exponential_range(candidate.dest_ftype)
    offsets = np.arange(len(limits)) - np.asarray(src_bias_starting_indices)[:, None]
    lost_bits = candidate.src_ftype.num_mantissa_bits - candidate.dest_ftype.num_mantissa_bits
    weights = np.where((offsets >= 0) & (offsets <= greatest - least), 4.0**-lost_bits, 1.0)
    costs = (np.asarray(histogram)[1:] * np.square(limits, dtype=np.float64) * weights).sum(1)
    (cheapest,) = np.nonzero(costs == costs.min())
    return float(costs.min()), min_scaling_bias + int(cheapest[len(cheapest) // 2])


def calculate_candidate_metric(
    hist_norm: np.ndarray, limits: np.ndarray, candidate: CandidateConfig, metric_type: str | None = None
) -> tuple[float, int]:
    """`calculate_metric_mse` over every bias, for counts that are divided by their total.

    The only `metric_type` is `"MSE"`.
    """
    if metric_type != "MSE":
        raise RuntimeError(f"The only metric is 'MSE', not {metric_type!r}.")
    starts = find_exponential_range(candidate.dest_ftype)[0] + _BIASES - round(np.log2(limits[0]))
    return calculate_metric_mse(hist_norm, limits, starts, candidate)


def host_fp8_mse_scale(src: np.ndarray, dtype: dtypes.dtype | None = None) -> tuple[float, int]:
    """`(cost, log2_scale)`: the scale for casting float16 or float32 data of any shape with least error.

    Any `dtype` but `float8_152` means `float8_143`.
    """
    array = without_bfloat16(as_array(src))
    if array.dtype not in (np.float16, np.float32):
        raise RuntimeError(f"A scale is chosen only for float16 or float32 data, not for {array.dtype}.")
    source = ieee_fp16_denorms if array.dtype == np.float16 else ieee_fp32_no_denorms
    target = float8_152_def if dtype is dtypes.float8_152 else float8_143_def
    counts, limits = log_histogram(array, source)
    candidate = CandidateConfig(dtype, source, target, array.dtype)
    cost, bias = calculate_candidate_metric(counts / max(array.size, 1), limits, candidate, "MSE")
    return cost, -bias


def host_fp8_mse_scale_pb(src: Any, dtype: dtypes.dtype | None = None) -> int:
    """Only the scale of `host_fp8_mse_scale`, for float data of any shape and a float8 `dtype`."""
    array = without_bfloat16(as_array(src))
    return host_fp8_mse_scale(
        array.astype(np.float32) if array.dtype == np.float64 else array, _float8.checked(dtype)
    )[1]
