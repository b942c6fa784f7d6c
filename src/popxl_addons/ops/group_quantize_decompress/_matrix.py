"""A compressed matrix as lowering carries it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np

from abele_kernels import int4_decompress, int4_matmul
from popxl.extend import Deferred
from popxl_addons.ops.group_quantize_decompress._host import CODES_PER_WORD


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class CompressedMatrix(Deferred):
    """The matrix of `codes (R, G, g/4)`, `scale (R, G)` and `bias (R, G)`, or its transpose.

    `dtypes` are those that it has been cast to, in order. Products skip these roundings.
    """

    codes: jax.Array
    scale: jax.Array
    bias: jax.Array
    dtypes: tuple[np.dtype, ...] = field(metadata={"static": True})
    transposed: bool = field(metadata={"static": True})
    int8_activations: bool = field(metadata={"static": True})

    def dense(self) -> jax.Array:
        rows = self._decompress(self.codes, self.scale, self.bias)
        return rows.T if self.transposed else rows

    def transpose(self, permutation: tuple[int, ...]) -> CompressedMatrix:
        return replace(self, transposed=self.transposed != (permutation == (1, 0)))

    def astype(self, dtype: np.dtype) -> CompressedMatrix | None:
        return replace(self, dtypes=(*self.dtypes, dtype)) if dtype in (np.float16, np.float32) else None

    def premultiply(self, rows: jax.Array) -> jax.Array:
        weights = (self.codes, self.scale, self.bias)
        return int4_matmul(rows, *weights, transposed=self.transposed, int8_activations=self.int8_activations)

    def take(self, indices: jax.Array, axis: int) -> jax.Array:
        if axis == int(self.transposed):
            taken = self._decompress(self.codes[indices], self.scale[indices], self.bias[indices])
        else:
            # One word holds a column's code, so only that word is decompressed.
            word, position = jnp.divmod(indices.astype(jnp.int32), CODES_PER_WORD)
            group, word = jnp.divmod(word, self.codes.shape[-1])
            words = self.codes[:, group, word][..., None, None]
            four = self._decompress(words, self.scale[:, group, None], self.bias[:, group, None])
            taken = jnp.moveaxis(jnp.take_along_axis(four, position[None, ..., None], -1)[..., 0], 0, -1)
        return taken if axis == 0 else jnp.moveaxis(taken, -1, 0)

    def _decompress(self, codes: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
        values = int4_decompress(codes, scale, bias)
        for dtype in self.dtypes:
            values = values.astype(dtype)
        return values
