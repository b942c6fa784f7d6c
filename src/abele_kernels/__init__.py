"""Abele's kernels as JAX functions: native code on a CPU, and plain JAX on other devices."""

from abele_kernels._int4 import int4_decompress, int4_matmul
from abele_kernels._selection import available_kernels, kernel_name

__all__ = ["available_kernels", "int4_decompress", "int4_matmul", "kernel_name"]
