"""Compressing and decompressing NumPy arrays."""

import numpy as np
from numpy.typing import ArrayLike

CODES_PER_WORD = 4
TOP_CODE = 15
# The first code of a word is its top nibble.
_SHIFTS = np.array([12, 8, 4, 0], np.uint16)


def check_group_size(length: int, group_size: int) -> None:
    """Require that an axis of `length` can be cut into groups that fill whole words."""
    if group_size <= 0 or group_size % CODES_PER_WORD:
        raise ValueError(f"group_size must be a positive multiple of {CODES_PER_WORD}, not {group_size}.")
    if length % group_size:
        raise ValueError(f"An axis of length {length} cannot be cut into groups of {group_size}.")


def group_quantize_compress_numpy(
    t: ArrayLike, group_size: int, dim: int = -1
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Round each run of `group_size` values along `dim` to 16 levels, from its minimum to its maximum.

    With that axis, of length L, moved to the end, the results are the uint16 codes
    `(..., L / group_size, group_size / 4)`, and the float16 scales and biases `(..., L / group_size, 1)`.
    """
    values = np.moveaxis(np.asarray(t), dim, -1)
    *leading, length = values.shape
    check_group_size(length, group_size)
    # bfloat16 has no common type with float16.
    dtype = np.float32 if values.dtype.kind == "V" else np.result_type(values.dtype, np.float16)
    groups = np.ascontiguousarray(values, dtype).reshape(*leading, length // group_size, group_size)
    scale, bias = _levels(groups.min(axis=-1, keepdims=True), groups.max(axis=-1, keepdims=True))

    steps = groups - bias
    # Dividing by infinity gives code 0 to a group that has no spread.
    steps /= np.where(scale == 0, np.float16(np.inf), scale)
    # Rounding the ends to float16 can leave values outside them.
    return pack_codes(np.clip(np.rint(steps, out=steps), 0, TOP_CODE, out=steps)), scale, bias


def pack_codes(codes: np.ndarray) -> np.ndarray:
    """The uint16 words `(..., n / 4)` that hold the codes `(..., n)`."""
    codes = np.ascontiguousarray(codes, np.uint8)
    return (codes[..., 0::2] << 4 | codes[..., 1::2]).view(">u2").astype(np.uint16)


def _levels(lowest: np.ndarray, highest: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if not (np.isfinite(lowest).all() and np.isfinite(highest).all()):
        raise ValueError("Values that are NaN or infinite cannot be quantised.")
    with np.errstate(all="ignore"):
        bias = lowest.astype(np.float16)
        scale = (highest.astype(np.float16) - bias) / np.float16(TOP_CODE)
        overflows = ~np.isfinite(np.float16(TOP_CODE) * scale + bias)
    if overflows.any():
        raise ValueError(
            f"A group has the range {float(lowest[overflows][0]):g} to {float(highest[overflows][0]):g}, "
            "which a float16 scale and bias cannot cover. Scale the values down."
        )
    return scale, bias


def group_quantize_decompress_numpy(
    t: np.ndarray, group_scale: np.ndarray, group_bias: np.ndarray, dim: int = -1
) -> np.ndarray:
    """`code * scale + bias` for the results of `group_quantize_compress_numpy`, in the original shape.

    The arithmetic is NumPy's, so float16 scales and biases give a float16 result that is rounded twice.
    """
    t, scale, bias = np.asarray(t), np.asarray(group_scale), np.asarray(group_bias)
    *leading, groups, words = t.shape
    codes = ((t[..., None] >> _SHIFTS) & TOP_CODE).reshape(*leading, groups, words * CODES_PER_WORD)
    scale, bias = (part[..., None] if part.shape == t.shape[:-1] else part for part in (scale, bias))
    values = codes.astype(np.float16) * scale + bias
    return np.moveaxis(values.reshape(*leading, groups * codes.shape[-1]), -1, dim)
