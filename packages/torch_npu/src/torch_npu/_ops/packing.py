"""Signed int4 values, eight to an int32, with the first in the lowest bits."""

import torch
from torch import Tensor

from torch_npu._ops.checks import ConstraintError

PER_WORD = 8


def check_packable(name: str, tensor: Tensor) -> None:
    if tensor.shape[-1] % PER_WORD:
        expected = f"have a last axis that is a multiple of {PER_WORD}, to be packed as int4"
        raise ConstraintError(name, expected, f"shape {tuple(tensor.shape)}")


def pack_int4(values: Tensor) -> Tensor:
    """Pack the low four bits of each integer along the last axis."""
    # Bytes are filled in order, which is the order of a word's bits on a little-endian host.
    pairs = values.to(torch.int8).reshape(values.numel() // 2, 2)
    words = values.new_empty((*values.shape[:-1], values.shape[-1] // PER_WORD), dtype=torch.int32)
    torch.bitwise_or(pairs[:, 0] & 0xF, pairs[:, 1] << 4, out=_bytes(words))
    return words


def unpack_int4(words: Tensor) -> Tensor:
    """The int8 values of words that were packed along the last axis."""
    pairs = _bytes(words.contiguous())
    # The right shift is arithmetic, so it extends the sign.
    values = torch.stack([(pairs << 4) >> 4, pairs >> 4], dim=-1)
    return values.view(*words.shape[:-1], words.shape[-1] * PER_WORD)


def unpack_matrix(matrix: Tensor) -> Tensor:
    """The int8 values of a matmul operand. Packed and then transposed, it grows along its rows."""
    if matrix.dtype != torch.int32:
        return matrix
    is_transposed = matrix.stride()[-2:] == (1, matrix.shape[-2]) and matrix.shape[-2:] != (1, 1)
    return unpack_int4(matrix.mT).mT if is_transposed else unpack_int4(matrix)


def _bytes(words: Tensor) -> Tensor:
    # Not `view(-1)`: that may keep the arbitrary stride of a lone element, which a dtype view refuses.
    return words.as_strided((words.numel(),), (1,)).view(torch.int8)
