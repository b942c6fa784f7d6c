"""A matrix product for each expert, in one call."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_npu._ops.checks import (
    FLOATS,
    ConstraintError,
    check_absent,
    check_choice,
    check_dtype,
    check_kind,
    check_rank,
    check_shape,
    check_tensor,
    has_values,
    required,
)
from torch_npu._ops.expert_product import Experts
from torch_npu._ops.groups import group_counts, group_runs
from torch_npu._ops.packing import matrix_size, unpack_matrix
from torch_npu._ops.registry import npu_op

_SEPARATE, _BY_ROWS, _BY_DEPTH = -1, 0, 2
_LEFT_OUT = (
    "offset",
    "activation_input",
    "activation_quant_scale",
    "activation_quant_offset",
    "act_type",
    "x_dtype",
    "weight_dtype",
    "scale_dtype",
    "per_token_scale_dtype",
)


@npu_op(left_out=_LEFT_OUT)
def npu_grouped_matmul(
    x: list[Tensor],
    weight: list[Tensor],
    *,
    bias: list[Tensor] | None = None,
    scale: list[Tensor] | None = None,
    offset: list[Tensor] | None = None,
    antiquant_scale: list[Tensor] | None = None,
    antiquant_offset: list[Tensor] | None = None,
    per_token_scale: list[Tensor] | None = None,
    group_list: Tensor | None = None,
    activation_input: list[Tensor] | None = None,
    activation_quant_scale: list[Tensor] | None = None,
    activation_quant_offset: list[Tensor] | None = None,
    split_item: int | None = 0,
    group_type: int | None = None,
    group_list_type: int | None = 0,
    act_type: int | None = 0,
    tuning_config: list[int] | None = None,
    output_dtype: torch.dtype | None = None,
    x_dtype: torch.dtype | None = None,
    weight_dtype: torch.dtype | None = None,
    scale_dtype: torch.dtype | None = None,
    per_token_scale_dtype: torch.dtype | None = None,
) -> list[Tensor]:
    """Multiply each expert's rows by its weight: one (E, K, N) tensor or E matrices, float, int8 or int4.

    `group_type` 0 gives one matrix, -1 a result for each tensor of `x`, and 2 splits the depth K.
    `group_list` holds running ends, or counts if `group_list_type` is 1.
    """
    for name, tensors in (("x", x), ("weight", weight)):
        if not tensors:
            raise ConstraintError(name, "hold at least one tensor", "an empty list")
        check_dtype(name, tensors[0], [*FLOATS, torch.int8, torch.int32])
        for tensor in tensors:
            check_dtype(name, tensor, [tensors[0].dtype], "throughout")
    check_choice("group_type", group_type, [_SEPARATE, _BY_ROWS, _BY_DEPTH])
    splits = [0, 1] if group_type == _SEPARATE else [2, 3]
    check_choice("split_item", split_item or 0, splits, f"when `group_type` is {group_type}")
    check_choice("group_list_type", group_list_type or 0, [0, 1], "(type 2 is not emulated)")
    for tensor in x:
        check_rank("x", tensor, 2, 6 if group_type == _SEPARATE else 2)
    for tensor in weight:
        check_rank("weight", tensor, 2, 3 if len(weight) == 1 and group_type != _BY_DEPTH else 2)

    parameters = {
        "bias": bias,
        "scale": None if output_dtype == torch.int32 else scale,
        "antiquant_scale": antiquant_scale,
        "antiquant_offset": antiquant_offset,
    }
    columns = [_following(name, tensors, "weight", weight) for name, tensors in parameters.items()]
    given = [Experts(*entry) for entry in zip(weight, *columns, strict=True)]
    token_scales = _following("per_token_scale", per_token_scale, "x", x)
    dtypes = [experts.check(x[0].dtype, token_scales[0], output_dtype) for experts in given]
    if group_type == _BY_DEPTH:
        return [_split_depth(x, given, group_list, not group_list_type)]

    rows = [unpack_matrix(tensor) for tensor in x]
    for matrix, token_scale in zip(rows, token_scales, strict=True):
        height = math.prod(matrix.shape[:-1])
        check_tensor("per_token_scale", token_scale, [torch.float32], (height,), (height, 1))
    product = _Product(given, rows, token_scales, x[0].dtype == torch.int32, dtypes[0])
    if group_type == _SEPARATE:
        check_absent("group_list", group_list, "when `group_type` is -1")
        return product.separate()
    return [product.stacked(group_list, not group_list_type)]


class _Product:
    def __init__(
        self,
        given: list[Experts],
        rows: list[Tensor],
        token_scales: Sequence[Tensor | None],
        is_int4: bool,
        dtype: torch.dtype,
    ) -> None:
        self.given, self.rows, self.token_scales = given, rows, token_scales
        self.is_int4, self.dtype = is_int4, dtype
        self.is_stack = given[0].weight.ndim == 3
        self.sizes = [matrix_size(experts.weight) for experts in given]
        self.expert_count = given[0].weight.shape[0] if self.is_stack else len(given)

    def separate(self) -> list[Tensor]:
        self._check_pairs()
        results = []
        for expert, (x, token_scale) in enumerate(zip(self.rows, self.token_scales, strict=True)):
            result = x.new_empty((*x.shape[:-1], self._size(expert)[1]), dtype=self.dtype)
            if has_values(x):
                self._multiply(expert, x.flatten(0, -2), token_scale, result.flatten(0, -2))
            results.append(result)
        return results

    def stacked(self, group_list: Tensor | None, are_ends: bool) -> Tensor:
        width = self.sizes[0][1]
        if any(size[1] != width for size in self.sizes):
            raise ConstraintError("weight", "have one width throughout", [size[1] for size in self.sizes])
        heights = [x.shape[0] for x in self.rows]
        is_joined = len(self.rows) == 1 and (group_list is not None or self.is_stack or len(self.given) > 1)
        if is_joined:
            group_list = required("group_list", group_list, "when `x` is one matrix")
            for depth, _ in self.sizes:
                _check_depth(self.rows[0], depth)
        else:
            self._check_pairs()
        counts = heights
        if group_list is not None:
            check_shape("group_list", group_list, [(self.expert_count,)], "with one entry for each expert")
            counts = group_counts("group_list", group_list, sum(heights), are_ends=are_ends)
        result = self.rows[0].new_empty((sum(heights), width), dtype=self.dtype)
        if not has_values(result):
            return result
        if not is_joined and counts != heights:
            raise ConstraintError("group_list", f"match the heights of `x`, {heights}", f"groups of {counts}")
        for expert, run in group_runs(counts):
            source, rows = (0, run) if is_joined else (expert, slice(None))
            token_scale = self.token_scales[source]
            token_scale = None if token_scale is None else token_scale[rows]
            self._multiply(expert, self.rows[source][rows], token_scale, result[run])
        result[sum(counts) :] = 0
        return result

    def _size(self, expert: int) -> tuple[int, int]:
        return self.sizes[0 if self.is_stack else expert]

    def _multiply(self, expert: int, x: Tensor, token_scale: Tensor | None, out: Tensor) -> None:
        chosen = self.given[0].pick(expert) if self.is_stack else self.given[expert]
        chosen.multiply(x, self.is_int4, token_scale, out)

    def _check_pairs(self) -> None:
        if len(self.rows) != self.expert_count:
            raise ConstraintError(
                "x", f"hold one tensor for each of {self.expert_count} weights", len(self.rows)
            )
        for expert, x in enumerate(self.rows):
            _check_depth(x, self._size(expert)[0])


def _split_depth(x: list[Tensor], given: list[Experts], group_list: Tensor | None, are_ends: bool) -> Tensor:
    when = "when `group_type` is 2"
    for name, count in (("x", len(x)), ("weight", len(given))):
        if count != 1:
            raise ConstraintError(name, f"hold one matrix {when}", count)
    left, right = x[0], given[0].weight
    check_dtype("x", left, FLOATS, when)
    check_kind("weight", right, [left.dtype], 2, 2)
    check_absent("bias", given[0].bias, when)
    _check_depth(left, right.shape[0])
    group_list = required("group_list", group_list, when)
    counts = group_counts("group_list", group_list, right.shape[0], are_ends=are_ends)
    result = left.new_zeros((group_list.shape[0], left.shape[0], right.shape[1]))
    for group, run in group_runs(counts):
        result[group] = left[:, run].float() @ right[run].float()
    return result


def _following(
    name: str, tensors: list[Tensor] | None, leader_name: str, leader: list[Tensor]
) -> Sequence[Tensor | None]:
    if tensors is None:
        return [None] * len(leader)
    if len(tensors) != len(leader):
        raise ConstraintError(name, f"hold as many tensors as `{leader_name}`, {len(leader)}", len(tensors))
    return tensors


def _check_depth(x: Tensor, depth: int) -> None:
    if x.shape[-1] != depth:
        raise ConstraintError("weight", f"have {x.shape[-1]} rows, one for each column of `x`", depth)
