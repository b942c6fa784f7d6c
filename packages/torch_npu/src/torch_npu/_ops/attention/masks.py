"""Which keys a query sees."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_npu._ops.checks import ConstraintError, check_choice, check_dtype

_COMPRESSED_SHAPE = (2048, 2048)
_UNLIMITED = 2**62


@dataclass(frozen=True)
class Visibility:
    """Query `i` sees key `j` if `-before <= j - i <= after` and `mask` (B or 1, N or 1, Sq, Skv) is zero.

    With `from_end`, the last query lines up with the last key, rather than the first with the first.
    """

    mask: Tensor | None = None
    before: int = _UNLIMITED
    after: int = _UNLIMITED
    from_end: bool = False

    def band(self, queries: int, keys: int) -> tuple[int, int]:
        """The lowest and highest `j - i` that is seen."""
        shift = keys - queries if self.from_end else 0
        return max(shift - self.before, -queries), min(shift + self.after, keys)

    def check_covers(self, query_lengths: list[int], key_lengths: list[int], listed: int = 0) -> None:
        """`listed` is the number of sequences with any padding entries, which the mask may also count."""
        if self.mask is None:
            return
        count, queries, keys = len(query_lengths), max(query_lengths, default=0), max(key_lengths, default=0)
        batch, _, height, width = self.mask.shape
        if not (batch == 1 or count <= batch <= max(count, listed)) or height < queries or width < keys:
            expected = f"cover {count} sequences of {queries} queries and {keys} keys"
            raise ConstraintError("atten_mask", expected, f"{batch} of {height} by {width}")


def check_options(mask: Tensor | None, sparse_mode: int, inner_precise: int) -> None:
    check_choice("sparse_mode", sparse_mode, [0, 1, 2, 3, 4], "(higher modes are not emulated)")
    check_choice("inner_precise", inner_precise, [0, 1, 2, 3])
    check_dtype("atten_mask", mask, [torch.bool, torch.uint8, torch.int8])


def is_compressed(mask: Tensor) -> bool:
    return mask.shape[-2:] == _COMPRESSED_SHAPE and all(size == 1 for size in mask.shape[:-2])


def visibility(mask: Tensor | None, sparse_mode: int, before: int, after: int, heads: int) -> Visibility:
    if mask is None:
        return Visibility()
    if sparse_mode >= 2:
        if not is_compressed(mask):
            expected = f"be 2048 by 2048 when `sparse_mode` is {sparse_mode}"
            raise ConstraintError("atten_mask", expected, f"shape {tuple(mask.shape)}")
        if sparse_mode == 4:
            return Visibility(None, before, after, from_end=True)
        return Visibility(after=0, from_end=sparse_mode == 3)
    full = mask[None, None] if mask.ndim == 2 else mask
    if full.ndim != 4 or full.shape[1] not in (1, heads):
        expected = f"be (Sq, Skv) or (B or 1, {heads} or 1, Sq, Skv) when `sparse_mode` is {sparse_mode}"
        raise ConstraintError("atten_mask", expected, f"shape {tuple(mask.shape)}")
    return Visibility(full) if sparse_mode == 1 else Visibility(full, before, after)
