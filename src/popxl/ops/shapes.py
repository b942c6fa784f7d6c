"""Ops that change the shape or the order of axes, as copies or as views."""

import math
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np

from popxl._ir.locating import located
from popxl._ir.primitive import Primitive
from popxl._ir.spec import Shape, TensorSpec
from popxl._ir.tensor import Tensor
from popxl._ir.transposed import transposed
from popxl.errors import popart_exception
from popxl.ops._rules import listed, required_tensor

__all__ = ["flatten", "flatten_", "reshape", "reshape_", "squeeze", "transpose", "transpose_"]


def _reshaped(t: Tensor, shape: Shape) -> TensorSpec:
    if math.prod(shape) != t.nelms:
        raise popart_exception(f"The {t.nelms} elements of shape {t.shape} do not make the shape {shape}.")
    return TensorSpec(shape, t.dtype)


def _permuted(t: Tensor, permutation: Shape) -> TensorSpec:
    if sorted(permutation) != list(range(t.rank)):
        raise popart_exception(f"{permutation} does not list each of the {t.rank} axes once.")
    return TensorSpec(tuple(t.shape[axis] for axis in permutation), t.dtype)


def _inverse(permutation: Shape) -> Shape:
    return tuple(np.argsort(permutation).tolist())


def _untranspose(new: jax.Array, old: jax.Array, permutation: Shape) -> list[jax.Array]:
    return [new.transpose(_inverse(permutation))]


RESHAPE: Primitive = Primitive(
    "Reshape",
    _reshaped,
    jnp.reshape,
    grad=lambda op, dy: RESHAPE(dy, shape=op.inputs[0].shape),
    named_after_input=True,
)
RESHAPE_ = RESHAPE.as_view(lambda new, old, shape: [new.reshape(old.shape)])
TRANSPOSE = Primitive(
    "Transpose",
    _permuted,
    transposed,
    grad=lambda op, dy: transpose(dy, _inverse(op.attrs["permutation"])),
    accepts_deferred=True,
    named_after_input=True,
)
TRANSPOSE_ = TRANSPOSE.as_view(_untranspose)


def _resolved_shape(t: Tensor, shape: Iterable[int]) -> Shape:
    extents = tuple(map(int, listed(shape)))
    if any(extent == 0 or extent < -1 for extent in extents):
        raise ValueError(f"Invalid shape value in reshape: {shape}. Each extent must be positive, or -1.")
    if extents.count(-1) > 1:
        raise ValueError(f"Reshape shape can contain at most one '-1' value, but is {shape}.")
    rest = required_tensor(t).nelms // abs(math.prod(extents))
    return tuple(rest if extent == -1 else extent for extent in extents)


def _resolved_permutation(t: Tensor, permutation: Iterable[int] | None) -> Shape:
    rank = required_tensor(t).rank
    axes = tuple(reversed(range(rank)) if permutation is None else map(int, permutation))
    if beyond := tuple(axis for axis in axes if axis >= rank):
        raise ValueError(
            f"Values in permutation must be less than the tensor's rank {rank}, unlike {beyond}."
        )
    return tuple(axis + rank if axis < 0 else axis for axis in axes)


@located
def reshape(t: Tensor, shape: Iterable[int]) -> Tensor:
    """A copy of `t` in `shape`, in row-major order. One extent may be -1, for whatever is left."""
    return RESHAPE(t, shape=_resolved_shape(t, shape))


@located
def reshape_(t: Tensor, shape: Iterable[int]) -> Tensor:
    """`reshape` as a view of `t`. No gradient flows through it."""
    return RESHAPE_(t, shape=_resolved_shape(t, shape))


@located
def flatten(t: Tensor) -> Tensor:
    """A copy of `t` of shape `(t.nelms,)`."""
    return reshape(t, (-1,))


@located
def flatten_(t: Tensor) -> Tensor:
    """A view of `t` of shape `(t.nelms,)`. No gradient flows through it."""
    return reshape_(t, (-1,))


@located
def squeeze(t: Tensor, axes: Iterable[int] | None = None) -> Tensor:
    """A copy of `t` without the given axes, which must have extent 1; by default, without all such axes."""
    shape = required_tensor(t).shape
    units = [axis for axis, extent in enumerate(shape) if extent == 1]
    dropped = units if axes is None else [axis + t.rank if axis < 0 else axis for axis in listed(axes)]
    if len(set(dropped)) != len(dropped) or not set(dropped) <= set(units):
        raise ValueError(
            f"Cannot squeeze the axes {axes} of shape {shape}: each must have extent 1 and be listed once."
        )
    return RESHAPE(t, shape=tuple(extent for axis, extent in enumerate(shape) if axis not in dropped))


@located
def transpose(t: Tensor, permutation: Iterable[int] | None = None) -> Tensor:
    """A copy of `t` whose axis `i` is its axis `permutation[i]`; by default, with the axes reversed."""
    return TRANSPOSE(t, permutation=_resolved_permutation(t, permutation))


@located
def transpose_(t: Tensor, permutation: Iterable[int] | None = None) -> Tensor:
    """`transpose` as a view of `t`. No gradient flows through it."""
    return TRANSPOSE_(t, permutation=_resolved_permutation(t, permutation))
