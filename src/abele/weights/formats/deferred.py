"""A stored matrix as lowering carries it, so that products and gathers read its parts."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import jax

import popxl
from abele.weights.formats.base import Format, Shape
from abele_kernels import routed_matmul
from popxl.extend import Deferred, Op, Primitive, Scope

Arrays = Sequence[jax.Array]


class KernelFormat(Format):
    """A format whose matrix is never built for a product or a gather."""

    def decode(self, parts: Sequence[popxl.Tensor], shape: Shape) -> popxl.Tensor:
        return _DECODE(*parts, stored_as=self, shape=tuple(shape))

    @abc.abstractmethod
    def dense(self, parts: Arrays, shape: Shape) -> jax.Array:
        """The float32 matrix."""

    @abc.abstractmethod
    def product(self, x: jax.Array, matrix: StoredMatrix) -> jax.Array | None:
        """`x @ matrix`, or None if there is no kernel for it."""

    def gather(self, parts: Arrays, shape: Shape, indices: jax.Array) -> jax.Array:
        """Rows of the matrix."""
        return self.dense([part[indices] for part in parts], shape)

    def routed_product(self, x: jax.Array, matrix: StoredMatrix, experts: jax.Array, count: int) -> jax.Array:
        """`product` of each row with the one of `count` matrices that it names."""
        dense = self.dense(matrix.parts, matrix.shape)
        return routed_matmul(x, dense, experts, count=count, transposed=matrix.transposed)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class StoredMatrix(Deferred):
    """The matrix of this `shape`, or its transpose."""

    parts: tuple[jax.Array, ...]
    stored_as: KernelFormat = field(metadata={"static": True})
    shape: Shape = field(metadata={"static": True})
    transposed: bool = field(metadata={"static": True})
    int8_activations: bool = field(metadata={"static": True})

    def dense(self) -> jax.Array:
        rows = self.stored_as.dense(self.parts, self.shape)
        return rows.T if self.transposed else rows

    def transpose(self, permutation: tuple[int, ...]) -> StoredMatrix:
        return replace(self, transposed=self.transposed != (permutation == (1, 0)))

    def premultiply(self, rows: jax.Array) -> jax.Array | None:
        return self.stored_as.product(rows, self)

    def take(self, indices: jax.Array, axis: int) -> jax.Array | None:
        return None if axis or self.transposed else self.stored_as.gather(self.parts, self.shape, indices)


def _infer(*parts: popxl.Tensor, stored_as: Format, shape: Shape) -> popxl.TensorSpec:
    expected = [spec.shape for spec in stored_as.parts(*shape).values()]
    if (found := [part.shape for part in parts]) != expected:
        raise ValueError(f"A {shape} matrix in {stored_as} has parts of the shapes {expected}, not {found}.")
    return popxl.TensorSpec(shape, popxl.float32)


def _lower(scope: Scope, op: Op, *parts: jax.Array) -> StoredMatrix:
    return StoredMatrix(parts, **op.attrs, transposed=False, int8_activations=scope.int8_activations)


_DECODE = Primitive("Decode", _infer, _lower, contextual=True)
