"""Looking rows up in a table, which may be spread over replicas."""

from functools import partial

import numpy as np

import popxl
from popxl import ops
from popxl_addons.layers._weights import truncated_normal
from popxl_addons.module import Module

__all__ = ["Embedding"]

_ROW_MULTIPLE = 16


class Embedding(Module):
    """From indices `(...)` to `(..., hidden_size)`, through `weight`, `(vocab_shard_size, hidden_size)`.

    Each group of `replica_grouping` holds one shard of the vocabulary. Subtract the shard's entry of
    `offsets` from the indices first; those of other shards then give zeros, so the results can be summed.
    """

    def __init__(
        self,
        dtype: popxl.dtype,
        vocab_size: int,
        hidden_size: int,
        axis: int = 0,
        replica_grouping: popxl.ReplicaGrouping | None = None,
    ) -> None:
        super().__init__()
        self.dtype = dtype
        self.vocab_size = vocab_size
        self.hidden_size = hidden_size
        self.axis = axis
        self.replica_grouping = replica_grouping
        self.n_shards = replica_grouping.num_groups if replica_grouping else 1
        self.vocab_shard_size = self.get_vocab_shard_size(vocab_size, self.n_shards)
        self.offsets = self.get_offsets(vocab_size, self.n_shards)

    @staticmethod
    def get_vocab_shard_size(vocab_size: int, n_shards: int) -> int:
        """The rows in each shard: an equal share, rounded up to a multiple of 16."""
        return -(-vocab_size // (n_shards * _ROW_MULTIPLE)) * _ROW_MULTIPLE

    @staticmethod
    def get_offsets(vocab_size: int, n_shards: int) -> np.ndarray:
        """The first index of each shard, `(n_shards,)`."""
        return np.arange(n_shards) * Embedding.get_vocab_shard_size(vocab_size, n_shards)

    def build(self, indices: popxl.Tensor) -> popxl.Tensor:
        """Declare the table, and gather `indices` from it along `axis`."""
        data = partial(truncated_normal, (self.vocab_shard_size, self.hidden_size))
        weight = self.add_variable_input("weight", data, self.dtype, replica_grouping=self.replica_grouping)
        return ops.gather(weight, indices, self.axis, zero_OOR=self.n_shards > 1)
