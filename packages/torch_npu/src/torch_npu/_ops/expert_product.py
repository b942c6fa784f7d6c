"""One expert's share of `npu_grouped_matmul`, for each pairing of operand types."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_npu._ops.checks import (
    FLOATS,
    HALF_FLOATS,
    ConstraintError,
    check_absent,
    check_choice,
    check_dtype,
    check_matches,
    check_shape,
    required,
)
from torch_npu._ops.packing import matrix_size, unpack_matrix
from torch_npu._ops.products import exact_product, int4_product, shifted_int4_product
from torch_npu._ops.quant_param import effective_scale, whole_scale
from torch_npu._ops.rounding import INT8

_SCALE_DTYPES = {torch.bfloat16: torch.bfloat16, torch.float16: torch.float32, torch.int8: torch.int64}


def check_scale_shape(
    name: str, scale: Tensor | None, experts: tuple[int, ...], depth: int, width: int, *, per_group: bool
) -> None:
    """After the `experts` axes, a scale is (N,), or if `per_group` (G, N) where G divides the depth."""
    if scale is None or not per_group or scale.ndim != len(experts) + 2:
        check_shape(name, scale, [(*experts, width)])
        return
    groups = scale.shape[-2]
    if groups == 0 or depth % groups:
        raise ConstraintError(name, f"have a number of groups that divides {depth}", groups)
    check_shape(name, scale, [(*experts, groups, width)])


@dataclass(frozen=True)
class Experts:
    """A weight and its parameters: those of one expert, or of all of them along a leading axis."""

    weight: Tensor
    bias: Tensor | None
    scale: Tensor | None
    antiquant_scale: Tensor | None
    antiquant_offset: Tensor | None

    def pick(self, expert: int) -> "Experts":
        return Experts(self.weight[expert], *(None if t is None else t[expert] for t in self._parameters()))

    def check(
        self, x_dtype: torch.dtype, token_scale: Tensor | None, output_dtype: torch.dtype | None
    ) -> torch.dtype:
        """Check the parameters against the operands' types, and return the dtype of the result."""
        if x_dtype in FLOATS:
            check_choice("output_dtype", output_dtype, [None, x_dtype], f"for {x_dtype} `x`")
            check_absent("per_token_scale", token_scale, f"for {x_dtype} `x`")
            self._check_for_floats(x_dtype)
            result = x_dtype
        else:
            result = output_dtype or torch.int8
            self._check_for_integers(x_dtype, token_scale, result)
        experts, (depth, width) = tuple(self.weight.shape[:-2]), matrix_size(self.weight)
        check_shape("bias", self.bias, [(*experts, width)])
        for name, scale in (("scale", self.scale), ("antiquant_scale", self.antiquant_scale)):
            check_scale_shape(name, scale, experts, depth, width, per_group=self.weight.dtype == torch.int32)
        return result

    def multiply(self, x: Tensor, is_int4: bool, token_scale: Tensor | None, out: Tensor) -> None:
        """Write one expert's result for the unpacked rows `x` to `out`."""
        weight = unpack_matrix(self.weight)
        if x.is_floating_point():
            values = x.float() @ self._dequantised(weight, x.dtype).float()
            out.copy_(values if self.bias is None else values.add_(self.bias))
            return
        if self.weight.dtype == torch.int32:
            scale = whole_scale(required("scale", self.scale, "for an int4 weight"))
            values = (
                int4_product(x, weight, scale)
                if is_int4
                else shifted_int4_product(x, weight, scale, self.bias)
            )
        else:
            values = exact_product(x, weight)
            if self.bias is not None:
                values.add_(self.bias)
            if self.scale is not None:
                is_encoded = self.scale.dtype == torch.int64
                values = values.float().mul_(
                    effective_scale(self.scale) if is_encoded else self.scale.float()
                )
        if out.dtype == torch.int8:
            INT8.round_into(values, out)
        else:
            out.copy_(values if token_scale is None else values.mul_(token_scale.reshape(-1, 1)))

    def _parameters(self) -> tuple[Tensor | None, ...]:
        return self.bias, self.scale, self.antiquant_scale, self.antiquant_offset

    def _dequantised(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        if self.antiquant_scale is None:
            return weight
        # The chip forms the weight in the dtype of `x`, so the sum and the product each round.
        scale = torch.atleast_2d(self.antiquant_scale)[:, None]
        values = weight.to(dtype).unflatten(0, (len(scale), len(weight) // len(scale)))
        if self.antiquant_offset is not None:
            values.add_(self.antiquant_offset.reshape(scale.shape))
        return values.mul_(scale).flatten(0, 1)

    def _check_for_floats(self, x_dtype: torch.dtype) -> None:
        when = f"for {x_dtype} `x`"
        quantised = (torch.int8, torch.int32) if x_dtype in HALF_FLOATS else ()
        check_dtype("weight", self.weight, [x_dtype, *quantised], when)
        check_dtype("bias", self.bias, [x_dtype if x_dtype == torch.float16 else torch.float32], when)
        check_absent("scale", self.scale, when)
        if self.weight.dtype == x_dtype:
            self._check_no_antiquant("for a float weight")
            return
        scale = required("antiquant_scale", self.antiquant_scale, f"for an integer weight and {x_dtype} `x`")
        check_dtype("antiquant_scale", scale, [x_dtype], "like `x`")
        check_matches("antiquant_offset", self.antiquant_offset, "antiquant_scale", scale)

    def _check_for_integers(
        self, x_dtype: torch.dtype, token_scale: Tensor | None, result: torch.dtype
    ) -> None:
        check_dtype("weight", self.weight, [x_dtype, torch.int32], f"for {x_dtype} `x`")
        self._check_no_antiquant("for integer `x`")
        if self.weight.dtype == torch.int32:
            when = "for an int4 weight"
            check_choice("output_dtype", result, HALF_FLOATS, when)
            check_dtype("scale", required("scale", self.scale, when), [torch.int64], when)
            check_dtype("bias", self.bias, [torch.float32], when)
            if x_dtype == torch.int32:
                check_absent("bias", self.bias, "for int4 `x`")
            return
        check_choice("output_dtype", result, [*_SCALE_DTYPES, torch.int32], "for int8 operands")
        when = f"when `output_dtype` is {result}"
        check_dtype("bias", self.bias, [torch.int32], "for int8 operands")
        if result not in HALF_FLOATS:
            check_absent("per_token_scale", token_scale, when)
        if result != torch.int32:
            check_dtype("scale", required("scale", self.scale, when), [_SCALE_DTYPES[result]], when)

    def _check_no_antiquant(self, when: str) -> None:
        check_absent("antiquant_scale", self.antiquant_scale, when)
        check_absent("antiquant_offset", self.antiquant_offset, when)
