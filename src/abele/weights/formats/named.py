"""Formats by name: those that hold GGUF's types, and those that a manifest describes."""

from collections.abc import Mapping
from typing import Any

from abele.weights.formats.base import Format
from abele.weights.formats.floats import BFloat16, Float16, Float32
from abele.weights.formats.packed import Packed
from abele.weights.formats.row_major import Int4, Int8

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

Q4_0 = Packed(4, 32)
Q4_1 = Packed(4, 32, offsets="added")
Q5_0 = Packed(5, 32)
Q5_1 = Packed(5, 32, offsets="added")
# A code is GGUF's signed byte plus 128.
Q8_0 = Packed(8, 32)
IQ4_NL = Packed(4, 32, table=_IQ4_LEVELS)
IQ4_XS = Packed(4, 32, table=_IQ4_LEVELS, scale_bits=6, block_size=256)
# GGUF subtracts its `dmin`, so `block_offsets` is `-dmin`.
Q2_K = Packed(2, 16, offsets="added", scale_bits=4, block_size=256)
Q4_K = Packed(4, 32, offsets="added", scale_bits=6, block_size=256)
Q5_K = Packed(5, 32, offsets="added", scale_bits=6, block_size=256)
Q3_K = Packed(3, 16, scale_bits=6, block_size=256)
Q6_K = Packed(6, 16, scale_bits=8, block_size=256)

GGUF_FORMATS: Mapping[str, Format] = {
    "F32": Float32(),
    "F16": Float16(),
    "BF16": BFloat16(),
    "Q4_0": Q4_0,
    "Q4_1": Q4_1,
    "Q5_0": Q5_0,
    "Q5_1": Q5_1,
    "Q8_0": Q8_0,
    "IQ4_NL": IQ4_NL,
    "IQ4_XS": IQ4_XS,
    "Q2_K": Q2_K,
    "Q3_K": Q3_K,
    "Q4_K": Q4_K,
    "Q5_K": Q5_K,
    "Q6_K": Q6_K,
}
_LAYOUTS = {"packed": Packed, "float32": Float32, "float16": Float16, "bfloat16": BFloat16}
_BY_BITS = {4: Int4, 8: Int8, 32: Float32}


def format_from_json(entry: Any) -> Format:
    """The inverse of `Format.to_json`. Anything else is a `ValueError`."""
    try:
        fields: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in entry.items()}
        kind = _LAYOUTS[fields.pop("layout")] if "layout" in fields else _BY_BITS[fields.pop("bits")]
        return kind(**fields)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"{entry!r} is not a format of weights.") from error
