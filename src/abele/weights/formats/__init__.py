"""The ways of storing an `(out, in)` matrix. Groups run along the inputs."""

from abele.weights.formats.base import Format, Parts, Shape
from abele.weights.formats.floats import BFloat16, Float16, Float32
from abele.weights.formats.named import (
    GGUF_FORMATS,
    IQ4_NL,
    IQ4_XS,
    Q2_K,
    Q3_K,
    Q4_0,
    Q4_1,
    Q4_K,
    Q5_0,
    Q5_1,
    Q5_K,
    Q6_K,
    Q8_0,
    format_from_json,
)
from abele.weights.formats.packed import Packed
from abele.weights.formats.quantized import Quantized
from abele.weights.formats.routing import routed_product
from abele.weights.formats.row_major import Int4, Int8
from abele_kernels import Codes

__all__ = [
    "GGUF_FORMATS",
    "IQ4_NL",
    "IQ4_XS",
    "Q2_K",
    "Q3_K",
    "Q4_0",
    "Q4_1",
    "Q4_K",
    "Q5_0",
    "Q5_1",
    "Q5_K",
    "Q6_K",
    "Q8_0",
    "BFloat16",
    "Codes",
    "Float16",
    "Float32",
    "Format",
    "Int4",
    "Int8",
    "Packed",
    "Parts",
    "Quantized",
    "Shape",
    "format_from_json",
    "routed_product",
]
