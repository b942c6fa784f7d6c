"""What the two matmul ops ask of their operands."""

from torch import Tensor

from torch_npu._ops.checks import ConstraintError, check_not_empty, check_rank
from torch_npu._ops.packing import unpack_matrix


def matmul_operands(most_axes: int | None = None, **operands: Tensor) -> tuple[Tensor, Tensor]:
    """Unpack the left and right operands, given by name, and check that they can be contracted."""
    for name, operand in operands.items():
        check_rank(name, operand, 2, most_axes)
        check_not_empty(name, operand)
    left_name, right_name = operands
    left, right = map(unpack_matrix, operands.values())
    if left.shape[-1] != right.shape[-2]:
        expected = f"have {left.shape[-1]} rows, one for each column of `{left_name}`"
        raise ConstraintError(right_name, expected, f"values of shape {tuple(right.shape)}")
    return left, right
