"""Signed int4 values, eight to an int32, with the first in the lowest bits."""

import torch
from torch import Tensor

from torch_npu._ops.checks import ConstraintError, has_values

PER_WORD = 8


def check_packable(name: str, tensor: Tensor) -> None:
    if tensor.shape[-1] % PER_WORD:
        expected = f"have a last axis that is a multiple of {PER_WORD}, to be packed as int4"
        raise ConstraintError(name, expected, f"shape {tuple(tensor.shape)}")


def pack_int4(values: Tensor) -> Tensor:
    """Pack the low four bits of each integer along the last axis."""
    words = values.new_empty((*values.shape[:-1], values.shape[-1] // PER_WORD), dtype=torch.int32)
    if not has_values(values):
        return words
    # Bytes are filled in order, which is the order of a word's bits on a little-endian host.
    pairs = values.to(torch.int8).reshape(values.numel() // 2, 2)
    torch.bitwise_or(pairs[:, 0] & 0xF, pairs[:, 1] << 4, out=_bytes(words))
    return words


def unpack_int4(words: Tensor) -> Tensor:
    """The int8 values of words that were packed along the last axis."""
    shape = (*words.shape[:-1], words.shape[-1] * PER_WORD)
    if not has_values(words):
        return words.new_empty(shape, dtype=torch.int8)
    # Each byte is widened to two, with a nibble at the top of each: interleaving two tensors is slower.
    pairs = _bytes(words.contiguous()).view(torch.uint8).to(torch.int16)
    spread = (pairs * 16).bitwise_and_(0xF0).bitwise_or_(pairs.mul_(256))
    # The right shift is arithmetic, so it extends the sign.
    return _bytes(spread).bitwise_right_shift_(4).view(shape)


def unpack_matrix(matrix: Tensor) -> Tensor:
    """The int8 values of a matmul operand. Packed and then transposed, it grows along its rows."""
    if matrix.dtype != torch.int32:
        return matrix
    return unpack_int4(matrix.mT).mT if _is_transposed(matrix) else unpack_int4(matrix)


def matrix_size(matrix: Tensor) -> tuple[int, int]:
    """The height and width that `unpack_matrix` would give."""
    height, width = matrix.shape[-2:]
    if matrix.dtype != torch.int32:
        return height, width
    return (height * PER_WORD, width) if _is_transposed(matrix) else (height, width * PER_WORD)


def _is_transposed(matrix: Tensor) -> bool:
    return matrix.stride()[-2:] == (1, matrix.shape[-2]) and matrix.shape[-2:] != (1, 1)


def _bytes(words: Tensor) -> Tensor:
    # Not `view(-1)`: that may keep the arbitrary stride of a lone element, which a dtype view refuses.
    return words.as_strided((words.numel(),), (1,)).view(torch.int8)
