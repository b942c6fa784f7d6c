"""Rounding float32 values to integer codes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_npu._ops.checks import ConstraintError, has_values
from torch_npu._ops.packing import PER_WORD, check_packable, pack_int4


@dataclass(frozen=True)
class CodeType:
    """A range of integers, and how a tensor of them is stored."""

    low: int
    high: int
    dtype: torch.dtype
    packed: bool = False

    def allocate(self, name: str, source: Tensor) -> Tensor:
        """An unfilled tensor for the codes of the argument `source`."""
        if not self.packed:
            return source.new_empty(source.shape, dtype=self.dtype)
        check_packable(name, source)
        return source.new_empty((*source.shape[:-1], source.shape[-1] // PER_WORD), dtype=self.dtype)

    def round_into(self, values: Tensor, codes: Tensor) -> Tensor:
        """Round to nearest even, saturate, and take NaN as 0. Uses `values` as scratch space."""
        if not has_values(values):
            return codes
        if self.high > 2**24:
            # float32 cannot hold the upper limit. Widening after the arithmetic changes no value.
            values = values.double()
        values.nan_to_num_(nan=0.0).clamp_(self.low, self.high).round_()
        return codes.copy_(pack_int4(values) if self.packed else values)

    def round(self, name: str, values: Tensor) -> Tensor:
        """`round_into` a new tensor."""
        return self.round_into(values, self.allocate(name, values))

    def round_dynamically(self, name: str, values: Tensor) -> tuple[Tensor, Tensor]:
        """The codes, and the scale that takes each row's largest magnitude to the highest code.

        Uses `values` as scratch space.
        """
        if values.shape[-1] == 0:
            raise ConstraintError(name, "have rows that are not empty", "rows of no elements")
        scale = values.abs().amax(dim=-1) / self.high
        # A row of zeros becomes NaN here, which rounds to 0.
        return self.round(name, values.div_(scale[..., None])), scale


INT4 = CodeType(-8, 7, torch.int32, packed=True)
INT8 = CodeType(-128, 127, torch.int8)
UINT8 = CodeType(0, 255, torch.uint8)
INT32 = CodeType(-(2**31), 2**31 - 1, torch.int32)
