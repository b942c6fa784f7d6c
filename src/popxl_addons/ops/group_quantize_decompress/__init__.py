"""4-bit weights: each group of values is stored as codes from 0 to 15, a scale and a bias."""

from popxl_addons.ops.group_quantize_decompress._host import TOP_CODE, pack_codes
from popxl_addons.ops.group_quantize_decompress.group_quantize_decompress import (
    group_quantize_compress_numpy,
    group_quantize_decompress,
    group_quantize_decompress_numpy,
)

__all__ = [
    "TOP_CODE",
    "group_quantize_compress_numpy",
    "group_quantize_decompress",
    "group_quantize_decompress_numpy",
    "pack_codes",
]
