"""The floating-point formats that float8 scales are chosen between."""

from typing import NamedTuple

import popxl

__all__ = ["FpDef", "float8_143_def", "float8_152_def", "ieee_fp16_denorms", "ieee_fp32_no_denorms"]


class FpDef(NamedTuple):
    """A floating-point format. `min_exp` and `max_exp` are binary exponents, with the bias removed."""

    num_exp_bits: int
    num_mantissa_bits: int
    fix_exponent_bias: int
    include_denorm: bool
    has_nans: bool
    max_value: float
    max_exp: int
    min_exp: int


float8_143_def = FpDef(4, 3, 8, True, False, 240.0, 7, -10)
float8_152_def = FpDef(5, 2, 16, True, False, 57344.0, 15, -17)
ieee_fp16_denorms = FpDef(5, 10, 15, True, True, 65504.0, 15, -14)
ieee_fp32_no_denorms = FpDef(8, 23, 127, False, True, 3.4028235e38, 127, -126)

_SOURCES = {popxl.float16: ieee_fp16_denorms, popxl.float32: ieee_fp32_no_denorms}
_TARGETS = {popxl.float8_143: float8_143_def, popxl.float8_152: float8_152_def}


def _formats(source: popxl.dtype, target: popxl.dtype) -> tuple[FpDef, FpDef]:
    """The formats on the two sides of a cast to float8."""
    if source not in _SOURCES:
        raise RuntimeError(f"A float8 scale is found for float16 or float32 data, not for {source}.")
    if target not in _TARGETS:
        raise TypeError(f"dtype must be popxl.float8_143 or popxl.float8_152, not {target}.")
    return _SOURCES[source], _TARGETS[target]
