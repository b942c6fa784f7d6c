"""Abele's kernels as JAX functions: native code on a CPU, Pallas on a GPU, and plain JAX elsewhere."""

from abele_kernels._attention import cached_attention, paged_attention
from abele_kernels._attention_gradients import attention_gradients
from abele_kernels._convolution import ConvGeometry, conv_data_gradient, conv_weight_gradient, convolve
from abele_kernels._dense import dense_matmul
from abele_kernels._int4 import int4_decompress, int4_matmul
from abele_kernels._int8 import int8_decompress, int8_matmul
from abele_kernels._norm import rms_norm
from abele_kernels._packed import packed_decompress, packed_matmul, packed_rows
from abele_kernels._packing import (
    TILE_ROWS,
    Codes,
    Grid,
    check_packable,
    pack_tiles,
    packed_shape,
    unpack_tiles,
)
from abele_kernels._pages import PagedCache, Places
from abele_kernels._reporting import kernel_name
from abele_kernels._rounding import round_group
from abele_kernels._routing import routed_matmul
from abele_kernels._sampling import NONE_ALLOWED, NOT_FINITE, SamplingOptions, sample_tokens
from abele_kernels._selection import available_kernels, plain_jax
from abele_kernels._store import store_in_cache, store_in_pages

__all__ = [
    "NONE_ALLOWED",
    "NOT_FINITE",
    "TILE_ROWS",
    "Codes",
    "ConvGeometry",
    "Grid",
    "PagedCache",
    "Places",
    "SamplingOptions",
    "attention_gradients",
    "available_kernels",
    "cached_attention",
    "check_packable",
    "conv_data_gradient",
    "conv_weight_gradient",
    "convolve",
    "dense_matmul",
    "int4_decompress",
    "int4_matmul",
    "int8_decompress",
    "int8_matmul",
    "kernel_name",
    "pack_tiles",
    "packed_decompress",
    "packed_matmul",
    "packed_rows",
    "packed_shape",
    "paged_attention",
    "plain_jax",
    "rms_norm",
    "round_group",
    "routed_matmul",
    "sample_tokens",
    "store_in_cache",
    "store_in_pages",
    "unpack_tiles",
]
