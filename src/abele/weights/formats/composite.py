"""Matrices that are made of other stored matrices. Like those, they are never built for a product."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import popxl
from abele_kernels import dense_matmul
from popxl import Tensor
from popxl.extend import Deferred, Primitive, Value, dense


def _product(rows: jax.Array, matrix: Value, transposed: bool) -> jax.Array:
    """`rows @ matrix`, or `rows @ matrix.T`."""
    facing = matrix.transpose((1, 0)) if isinstance(matrix, Deferred) and transposed else matrix
    if isinstance(facing, Deferred) and (product := facing.premultiply(rows)) is not None:
        return product
    return dense_matmul(rows, dense(matrix), left_transposed=False, right_transposed=transposed)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Joined(Deferred):
    """`bands` with these numbers of `rows`, one above the other. Each may have an order of columns."""

    bands: tuple[Value, ...]
    orders: tuple[jax.Array | None, ...]
    rows: tuple[int, ...] = field(metadata={"static": True})
    transposed: bool = field(default=False, metadata={"static": True})

    def dense(self) -> jax.Array:
        whole = jnp.concatenate(list(map(_unordered, map(dense, self.bands), self.orders)))
        return whole.T if self.transposed else whole

    def transpose(self, permutation: tuple[int, ...]) -> Joined:
        return replace(self, transposed=self.transposed != (permutation == (1, 0)))

    def premultiply(self, rows: jax.Array) -> jax.Array:
        if self.transposed:
            ordered = (rows if order is None else rows[:, order] for order in self.orders)
            return jnp.concatenate(
                [_product(x, band, True) for x, band in zip(ordered, self.bands, strict=True)], axis=1
            )
        parts = jnp.split(rows, np.cumsum(self.rows)[:-1], axis=1)
        products = (_product(x, band, False) for x, band in zip(parts, self.bands, strict=True))
        return functools.reduce(jnp.add, map(_unordered, products, self.orders))


def _unordered(x: jax.Array, order: jax.Array | None) -> jax.Array:
    return x if order is None else x[:, jnp.argsort(order)]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Chosen(Deferred):
    """The one of `matrices` that `index` names at run time. They have one shape, in any formats."""

    index: jax.Array
    matrices: tuple[Value, ...]
    transposed: bool = field(default=False, metadata={"static": True})

    def apply(self, use: Callable[[Value], jax.Array]) -> jax.Array:
        """`use` of the chosen matrix. Each is read where it lies, in a branch of its own."""
        return lax.switch(self.index, [functools.partial(use, matrix) for matrix in self.matrices])

    def dense(self) -> jax.Array:
        return self.apply(dense).T if self.transposed else self.apply(dense)

    def transpose(self, permutation: tuple[int, ...]) -> Chosen:
        return replace(self, transposed=self.transposed != (permutation == (1, 0)))

    def premultiply(self, rows: jax.Array) -> jax.Array:
        return self.apply(lambda matrix: _product(rows, matrix, self.transposed))


def join(bands: Sequence[Tensor], orders: Sequence[Tensor | None]) -> Tensor:
    """Decoded matrices, one above the other. Column `j` of a band is column `order[j]` of the result."""
    if len(bands) == 1 and orders[0] is None:
        return bands[0]
    given = [order for order in orders if order is not None]
    return _JOIN(
        *bands,
        *given,
        rows=tuple(band.shape[0] for band in bands),
        has_order=tuple(o is not None for o in orders),
    )


def choose(index: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """`matrices[index]`, for decoded matrices and an int32 scalar."""
    return _CHOOSE(index, *matrices) if len(matrices) > 1 else matrices[0]


def _join(*operands: Value, rows: tuple[int, ...], has_order: tuple[bool, ...]) -> Joined:
    given = map(dense, operands[len(rows) :])
    return Joined(operands[: len(rows)], tuple(next(given) if has else None for has in has_order), rows)


_JOIN = Primitive(
    "JoinMatrices",
    lambda first, *_, rows, has_order: popxl.TensorSpec((sum(rows), first.shape[1]), popxl.float32),
    _join,
    accepts_deferred=True,
)
_CHOOSE = Primitive(
    "ChooseMatrix",
    lambda index, first, *_: first.spec,
    lambda index, *matrices: Chosen(index, matrices),
    accepts_deferred=True,
)
