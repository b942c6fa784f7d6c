"""A lookup in a symbolic table computes only the entries that it takes."""

from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np

import popxl
from popxl import ops
from popxl.extend import Deferred, Primitive
from tests.harness import evaluate


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Outer(Deferred):
    """The outer product of two vectors. It can be made dense only if it declines lookups."""

    left: jax.Array
    right: jax.Array
    declines: bool = field(metadata={"static": True})

    def dense(self):
        assert self.declines
        return jnp.outer(self.left, self.right)

    def transpose(self, permutation):
        return replace(self, left=self.right, right=self.left)

    def astype(self, dtype):
        return replace(self, left=self.left.astype(dtype), right=self.right.astype(dtype))

    def take(self, indices, axis):
        return None if self.declines or axis else self.left[indices][..., None] * self.right


OUTER = Primitive("Outer", lambda a, b, declines: popxl.TensorSpec(a.shape + b.shape, a.dtype), Outer)


def test_gather_takes_from_a_transposed_and_cast_table():
    def build(a, b, indices):
        tables = [ops.cast(OUTER(a, b, declines=declines).T, popxl.float16) for declines in (False, True)]
        return [ops.gather(table, indices, zero_OOR=True) for table in tables]

    results = evaluate(build, np.float32([1, 2]), np.float32([3, 4, 5]), np.int32([[2, -1], [0, 3]]))
    np.testing.assert_array_equal(results, [[[[5, 10], [0, 0]], [[3, 6], [0, 0]]]] * 2)
