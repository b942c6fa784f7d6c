"""The op that decompresses a 4-bit matrix."""

import jax
import jax.numpy as jnp

import popxl
from popxl.extend import Op, Primitive, Scope
from popxl_addons.ops.group_quantize_decompress._host import (
    CODES_PER_WORD,
    group_quantize_compress_numpy,
    group_quantize_decompress_numpy,
)
from popxl_addons.ops.group_quantize_decompress._matrix import CompressedMatrix

__all__ = ["group_quantize_compress_numpy", "group_quantize_decompress", "group_quantize_decompress_numpy"]


def _infer(
    t: popxl.Tensor, group_scale: popxl.Tensor, group_bias: popxl.Tensor, dim: int
) -> popxl.TensorSpec:
    if t.rank != 3:
        raise NotImplementedError(f"Only a matrix can be decompressed, from codes of rank 3, not {t.shape}.")
    rows, groups, words = t.shape
    for name, part in (("group_scale", group_scale), ("group_bias", group_bias)):
        if part.shape not in ((rows, groups, 1), (rows, groups)):
            raise ValueError(
                f"{name} must have shape {(rows, groups, 1)} or {(rows, groups)}, not {part.shape}."
            )
        if part.dtype not in (popxl.float16, popxl.float32):
            raise TypeError(f"{name} must be float16 or float32, not {part.dtype.name}.")
    if t.dtype is not popxl.uint16:
        raise TypeError(f"The packed codes must be uint16, not {t.dtype.name}.")
    if dim not in (-2, -1, 0, 1):
        raise ValueError(f"dim must be an axis of a matrix, not {dim}.")
    shape = (rows, groups * words * CODES_PER_WORD)
    return popxl.TensorSpec(shape if dim % 2 else shape[::-1], group_scale.dtype)


def _lower(scope: Scope, op: Op, codes: jax.Array, scale: jax.Array, bias: jax.Array) -> CompressedMatrix:
    common = jnp.promote_types(scale.dtype, bias.dtype)
    return CompressedMatrix(
        codes,
        scale.reshape(codes.shape[:2]).astype(common),
        bias.reshape(codes.shape[:2]).astype(common),
        dtypes=(scale.dtype,),
        transposed=op.attrs["dim"] % 2 == 0,
        int8_activations=scope.int8_activations,
    )


DECOMPRESS = Primitive("GroupQuantizeDecompress", _infer, _lower, contextual=True)


def group_quantize_decompress(
    t: popxl.Tensor, group_scale: popxl.Tensor, group_bias: popxl.Tensor, dim: int = -1
) -> popxl.Tensor:
    """The matrix `code * scale + bias`, in the dtype of the scale. It has no gradient.

    `t` is uint16 `(R, G, g/4)`, and the scale and bias are `(R, G, 1)` or `(R, G)`. The result is
    `(R, G * g)`, or its transpose if `dim` is 0. A matmul or a gather reads it from the packed codes,
    also after calls, transposes and casts, so that it is only built if some other op needs it.
    """
    return DECOMPRESS(t, group_scale, group_bias, dim=dim, name=f"{t.name}_decompressed")
