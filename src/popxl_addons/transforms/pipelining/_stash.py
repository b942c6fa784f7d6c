"""A ring of values, which an early stage writes and a later one reads."""

from functools import partial

import numpy as np

import popxl
from popxl import Tensor, TensorByRef, ops
from popxl_addons.module import Module


def _add_counter(module: Module) -> Tensor:
    return module.add_variable_input("counter", partial(np.zeros, (1,), np.uint32), popxl.uint32, by_ref=True)


class Stash(Module):
    """Writes a tensor to the next entry of the variable `stash`, of shape `(stash_size, *t.shape)`."""

    def build(self, t: Tensor, stash_size: int) -> None:
        counter = _add_counter(self)
        zeros = partial(np.zeros, (stash_size, *t.shape), t.dtype.as_numpy())
        stash = self.add_variable_input("stash", zeros, t.dtype, by_ref=True)
        with popxl.in_sequence():
            ops.dynamic_update_(stash, counter, t.reshape((1, *t.shape)), [0], [1], no_overlap=True)
            ops.increment_mod_(counter, 1, stash_size)


class Restore(Module):
    """Reads the next entry, of shape `stash.shape[1:]`, from the ring of a `Stash`."""

    def build(self, stash: TensorByRef) -> Tensor:
        counter = _add_counter(self)
        with popxl.in_sequence():
            entry = ops.dynamic_slice(stash, counter, [0], [1], no_overlap=True)
            ops.increment_mod_(counter, 1, stash.shape[0])
            return entry.reshape(stash.shape[1:])
