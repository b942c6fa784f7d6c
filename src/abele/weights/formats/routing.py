"""The product of a mixture of experts, as an op."""

from dataclasses import replace

import jax

import popxl
from abele.weights.formats.composite import Chosen
from abele.weights.formats.deferred import StoredMatrix
from abele_kernels import routed_matmul
from popxl import Tensor
from popxl.extend import GradOp, Primitive, Value, dense


def routed_product(x: Tensor, matrix: Tensor, experts: Tensor, count: int) -> Tensor:
    """`x[i] @ W[experts[i]].T` for each row, where `W` is `matrix` cut into `count` by rows.

    Only the chosen experts are read. The gradient reaches `x` alone.

    Args:
        x: float32 `(R, in)`.
        matrix: `(count * out, in)`, from `Format.decode`.
        experts: int32 `(R,)`. A row whose expert does not exist, such as -1, gives zeros.
        count: The number of experts.

    Returns:
        float32 `(R, out)`.
    """
    return _ROUTED_PRODUCT(x, matrix, experts, count=count, transposed=True)


def _infer(x: Tensor, matrix: Tensor, experts: Tensor, count: int, transposed: bool) -> popxl.TensorSpec:
    if (x.dtype, matrix.dtype, experts.dtype) != (popxl.float32, popxl.float32, popxl.int32):
        raise TypeError("routed_product needs float32 rows and matrix, and int32 experts.")
    if matrix.rank == 2 and experts.rank == 1 and count > 0 and matrix.shape[0] % count == 0:
        width, depth = (matrix.shape[0] // count, matrix.shape[1])[:: 1 if transposed else -1]
        if x.shape == (*experts.shape, depth):
            return popxl.TensorSpec((*experts.shape, width), popxl.float32)
    raise ValueError(
        f"routed_product needs (R, in), ({count} * out, in) and (R,), "
        f"not {x.shape}, {matrix.shape} and {experts.shape}."
    )


def _lower(x: Value, matrix: Value, experts: Value, count: int, transposed: bool) -> jax.Array:
    if isinstance(matrix, Chosen) and not matrix.transposed:
        return matrix.apply(lambda chosen: _lower(x, chosen, experts, count, transposed))
    if isinstance(matrix, StoredMatrix) and not matrix.transposed:
        facing = replace(matrix, transposed=transposed)
        return matrix.stored_as.routed_product(dense(x), facing, dense(experts), count)
    return routed_matmul(dense(x), dense(matrix), dense(experts), count=count, transposed=transposed)


def _grad(op: GradOp, dy: Tensor) -> Tensor:
    count, transposed = op.forward.attrs["count"], op.forward.attrs["transposed"]
    return _ROUTED_PRODUCT(dy, op.inputs[1], op.inputs[2], count=count, transposed=not transposed)


_ROUTED_PRODUCT = Primitive("RoutedProduct", _infer, _lower, grad=_grad, accepts_deferred=True)
