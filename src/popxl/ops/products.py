"""Matrix products."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from abele_kernels import dense_matmul
from popxl import dtypes
from popxl._compiler.scope import HALVES, widened
from popxl._ir.context import CONTEXT
from popxl._ir.deferred import Deferred, Value, dense
from popxl._ir.gradients import GradOp
from popxl._ir.locating import located
from popxl._ir.primitive import Primitive
from popxl._ir.spec import Shape, TensorSpec
from popxl._ir.tensor import Tensor
from popxl._ir.transposed import Transposed, as_stored
from popxl.errors import popart_exception
from popxl.ops._rules import broadcast_shape, memory_hint
from popxl.ops.shapes import RESHAPE, transpose

__all__ = ["matmul"]

_PARTIALS = {"": dtypes.float32, "float": dtypes.float32, "half": dtypes.float16}


def product_shape(lhs: Shape, rhs: Shape) -> Shape:
    """The shape of `numpy.matmul` on these shapes."""
    if not lhs or not rhs:
        raise popart_exception("matmul cannot take a scalar; multiply by it with `*`.")
    contracted = rhs[-2] if len(rhs) > 1 else rhs[0]
    if lhs[-1] != contracted:
        remedy = (
            " PopXL weights are (in, out); transpose a PyTorch weight with `.T`."
            if lhs[-1] == rhs[-1]
            else ""
        )
        raise popart_exception(f"matmul cannot contract {lhs} with {rhs}: {lhs[-1]} != {contracted}.{remedy}")
    return (*broadcast_shape(lhs[:-2], rhs[:-2]), *lhs[-2:-1], *(rhs[-1:] if len(rhs) > 1 else ()))


def _infer(lhs: Tensor, rhs: Tensor, output_type: dtypes.dtype | None, **_: bool) -> TensorSpec:
    if any(dtype and dtype.is_float8 for dtype in (lhs.dtype, rhs.dtype, output_type)):
        raise popart_exception("matmul cannot take or give float8; use ops.matmul_pow2scaled.")
    return TensorSpec(product_shape(lhs.shape, rhs.shape), output_type or lhs.dtype)


def _is_compressed(value: Value) -> bool:
    return isinstance(as_stored(value), Deferred)


def _multiply_arrays(lhs: Value, rhs: Value) -> jax.Array:
    left, right = dense(as_stored(lhs)), dense(as_stored(rhs))
    if not all(x.dtype == jnp.float32 or x.dtype in HALVES for x in (left, right)):
        return jnp.matmul(widened(dense(lhs)), widened(dense(rhs)), precision=lax.Precision.HIGHEST)
    if left.dtype == right.dtype and left.dtype in HALVES:
        # A new function each time, or JAX would reuse a trace that was made for another kernel.
        return lax.platform_dependent(lhs, rhs, cpu=partial(_multiply_widened), default=_multiply_halves)
    return _multiply_widened(lhs, rhs)


def _multiply_widened(lhs: Value, rhs: Value) -> jax.Array:
    stored = (dense(as_stored(value)) for value in (lhs, rhs))
    # The kernel widens float16 itself, a tile at a time.
    left, right = (x if x.dtype == jnp.float16 else widened(x) for x in stored)
    return dense_matmul(
        left, right, left_transposed=isinstance(lhs, Transposed), right_transposed=isinstance(rhs, Transposed)
    )


def _multiply_halves(lhs: Value, rhs: Value) -> jax.Array:
    """In their own type, which a GPU's tensor cores take, with the sums in float32."""
    return jnp.matmul(dense(lhs), dense(rhs), preferred_element_type=jnp.float32)


def multiply(lhs: Value, rhs: Value) -> jax.Array:
    """`lhs @ rhs`, through the kernel of a compressed matrix if one of them is that. Halves give float32."""
    if isinstance(lhs, Deferred) and _is_compressed(lhs):
        if not _is_compressed(rhs) and (flipped := lhs.transpose((1, 0))):
            rhs = dense(rhs)
            return multiply(rhs, flipped) if rhs.ndim == 1 else multiply(rhs.mT, flipped).mT
        lhs = dense(lhs)
    if not isinstance(rhs, Deferred) and rhs.ndim == 1:
        return multiply(lhs, rhs[:, None])[..., 0]
    if isinstance(lhs, Transposed) and not _is_compressed(rhs):
        return _multiply_arrays(lhs, rhs)
    lhs = dense(lhs)
    # Where only one side has batch axes, they are faster as rows.
    rows = lhs.reshape(math.prod(lhs.shape[:-1]), lhs.shape[-1])
    if isinstance(rhs, Deferred) and (product := rhs.premultiply(rows.astype(jnp.float32))) is not None:
        return product.reshape(*lhs.shape[:-1], product.shape[-1])
    rhs = dense(rhs) if _is_compressed(rhs) else rhs
    if dense(as_stored(rhs)).ndim == 2:
        product = _multiply_arrays(rows, rhs)
        return product.reshape(*lhs.shape[:-1], product.shape[-1])
    return _multiply_arrays(rows, rhs)[..., 0, :] if lhs.ndim == 1 else _multiply_arrays(lhs, rhs)


def _swapped(matrix: Value) -> Value:
    return matrix.stored if isinstance(matrix, Transposed) else Transposed(dense(matrix))


def _matmul(lhs: Value, rhs: Value, output_type: dtypes.dtype | None, by_columns: bool = False) -> Value:
    """With `by_columns` the transpose is computed, for a result that will be transposed again."""
    left, right = as_stored(lhs), as_stored(rhs)
    if by_columns and output_type and not isinstance(left, Deferred) and not isinstance(right, Deferred):
        product = _matmul(_swapped(rhs), _swapped(lhs), output_type)
        return Transposed(dense(product).astype(output_type.on_device))
    if output_type and not isinstance(left, Deferred):
        # Integers would wrap in their own type, before the result is converted.
        wide = jnp.promote_types(left.dtype, output_type.on_device)
        if not (left.dtype in HALVES and wide == jnp.float32):
            lhs = Transposed(left.astype(wide)) if isinstance(lhs, Transposed) else left.astype(wide)
    return multiply(lhs, rhs)


def _shaped(t: Tensor, *shape: int) -> Tensor:
    return t if t.shape == shape else RESHAPE(t, shape=shape)


def _flipped(t: Tensor) -> Tensor:
    return transpose(t, (*range(t.rank - 2), t.rank - 1, t.rank - 2))


def _is_flipped(t: Tensor) -> bool:
    """Whether `t` was made by a transpose that puts the last axis second to last."""
    maker = t._producer
    return maker is not None and tuple(maker.attrs.get("permutation", ()))[-2:-1] == (t.rank - 1,)


def _grad(op: GradOp, dy: Tensor) -> tuple[Tensor, Tensor]:
    def product(a: Tensor, b: Tensor, index: int) -> Tensor:
        like, by_columns = op.inputs[index], _is_flipped(op.forward.inputs[index])
        result = MATMUL(a, b, output_type=like.dtype, by_columns=by_columns, hints=op.forward.hints)
        return _shaped(result, *like.shape) if result.nelms == like.nelms else result

    lhs, rhs = op.inputs
    a = _shaped(lhs, 1, *lhs.shape) if lhs.rank == 1 else lhs
    b = _shaped(rhs, *rhs.shape, 1) if rhs.rank == 1 else rhs
    if b.rank == 2:
        # One product over all the rows, instead of one for each batch entry and then a sum.
        a = _shaped(a, math.prod(a.shape[:-1]), a.shape[-1])
    dy = _shaped(dy, *product_shape(a.shape, b.shape))
    da, db = product(dy, _flipped(b), 0), product(_flipped(a), dy, 1)
    return da, _shaped(db, *db.shape[:-1]) if rhs.rank == 1 and db.rank > 1 else db


MATMUL = Primitive("MatMul", _infer, _matmul, grad=_grad, numeric=True, accepts_deferred=True)


@located
def matmul(
    lhs: Tensor,
    rhs: Tensor,
    available_memory_proportion: float | None = None,
    output_type: dtypes.dtype | None = None,
    partials_type: dtypes.dtype | None = None,
) -> Tensor:
    """`(..., m, k) @ (..., k, n)` as `(..., m, n)`, with vectors and batch axes as in `numpy.matmul`.

    The result has `output_type`, or else the dtype of `lhs`. Floats are always accumulated in at
    least float32; `partials_type` and `available_memory_proportion` are only recorded.
    """
    if partials_type is None:
        option = CONTEXT.ir._options.partialsTypeMatMuls
        if option.lower() not in _PARTIALS:
            raise ValueError(
                f"The option partialsTypeMatMuls must be 'float', 'half' or empty, not {option!r}."
            )
        partials_type = _PARTIALS[option.lower()]
    if partials_type not in _PARTIALS.values():
        raise ValueError(f"partials_type must be popxl.float16 or popxl.float32, not {partials_type}.")
    hints = {
        "available_memory_proportion": memory_hint(available_memory_proportion),
        "partials_type": partials_type,
    }
    return MATMUL(lhs, rhs, output_type=output_type, hints=hints)
