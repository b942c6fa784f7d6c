"""A network cut over replicas, each with some heads, some of each perceptron and some of the vocabulary.

The first projection of a pair is cut by rows and the second by columns, so a layer needs two sums
over the replicas. Cuts fall between heads and between groups of quantised weights. Where those run
out, a replica gets zeros, which add nothing.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

import popxl
from abele._instances import shared_ir
from abele._tensor_file import ArraySpec
from abele.models.architecture import Architecture, role_of
from abele.models.layers import Projection, declare
from abele.models.low_rank import LowRank
from abele.models.network import Network, Transformer
from popxl import Tensor, ops
from popxl.ops.collectives import replicated_all_gather, replicated_all_reduce
from popxl_addons import Module, NamedTensors

_FIRST_TOKEN = "first_token"


@dataclass(frozen=True)
class Cut:
    """Rows (axis 0) or columns (axis 1) that are `sections` side by side. A replica has `shares` of each."""

    axis: int
    sections: tuple[int, ...]
    shares: tuple[int, ...]

    def parts(self, array: np.ndarray, replicas: int) -> np.ndarray:
        """`(replicas, ...)` from an array whose entries on the axis may each stand for several columns."""
        columns_each = sum(self.sections) // array.shape[self.axis]
        pieces = []
        for section, share in zip(
            np.split(array, np.cumsum(self.sections)[:-1] // columns_each, self.axis),
            self.shares,
            strict=True,
        ):
            padding = [(0, 0)] * array.ndim
            padding[self.axis] = 0, replicas * share // columns_each - section.shape[self.axis]
            pieces.append(np.stack(np.split(np.pad(section, padding), replicas, self.axis)))
        return np.concatenate(pieces, self.axis + 1)


def share_of(count: int, width: int, group_size: int, replicas: int) -> int:
    """How many of `count` units of `width` columns each replica takes, so that no group is cut."""
    together = math.lcm(width, group_size) // width
    return together * -(-count // (together * replicas))


class ParallelNetwork(Network):
    """`whole` over several replicas. Its `architecture` and `arrays` are those of one replica."""

    def __init__(self, whole: Network, replicas: int) -> None:
        size, formats = whole.architecture, whole.formats
        qkv, output, up, down = size.projections()
        queries = size.heads // size.kv_heads * size.head_width
        part = size.resized(
            share_of(size.kv_heads, queries, getattr(formats[output], "group_size", 1), replicas),
            share_of(size.inner_width, 1, getattr(formats[down], "group_size", 1), replicas),
            share_of(size.vocabulary, 1, 1, replicas),
        )
        gates = size.projections()[up].shape[0] // size.inner_width

        def cut(axis: int, sections: Callable[[Architecture], tuple[int, ...]]) -> Cut:
            return Cut(axis, sections(size), sections(part))

        self._whole, self._replicas, self._summed = whole, replicas, (output, down)
        self._cuts = {
            qkv: cut(0, lambda a: tuple(n * a.head_width for n in (a.heads, a.kv_heads, a.kv_heads))),
            output: cut(1, lambda a: (a.heads * a.head_width,)),
            up: cut(0, lambda a: (a.inner_width,) * gates),
            down: cut(1, lambda a: (a.inner_width,)),
            **dict.fromkeys(("embedding", "head"), cut(0, lambda a: (a.vocabulary,))),
        }
        low_ranks = {
            role: LowRank.of(part.projections()[role], low_rank.rank, low_rank.scale)
            for role, low_rank in whole.low_ranks.items()
        }
        super().__init__(part, formats, self._array, whole.int8_activations, low_ranks)

    def arrays(self) -> dict[str, ArraySpec]:
        return super().arrays() | {_FIRST_TOKEN: ArraySpec((), np.dtype(np.int32))}

    def module(self) -> Module:
        return _Transformer(self, self._summed, self._whole.architecture.vocabulary)

    def new_ir(self) -> popxl.Ir:
        return shared_ir(self._replicas)

    def variables(self) -> NamedTensors:
        alone, variables = popxl.gir().replica_grouping(group_size=1), {}
        for name, spec in self.arrays().items():
            array = self.array(name)
            grouping = alone if array.ndim > len(spec.shape) else None
            variables[name] = popxl.variable(array, name=name, replica_grouping=grouping)
        return NamedTensors.from_dict(variables)

    def _array(self, name: str) -> np.ndarray:
        """A variable's data, with a first axis over the replicas unless they share it."""
        if name == _FIRST_TOKEN:
            return np.arange(self._replicas, dtype=np.int32) * self.architecture.vocabulary
        role, _, part = role_of(name).rpartition(".")
        array, cut = self._whole.array(name), self._cuts.get(role)
        if cut is None or part == ("lora_b" if cut.axis else "lora_a"):
            return array
        if part == "bias" and cut.axis:
            # The sum must count it once.
            return np.pad(array[None], [(0, self._replicas - 1), (0, 0)])
        return cut.parts(np.asarray(array), self._replicas)


class _Transformer(Transformer):
    def __init__(self, network: Network, summed: tuple[str, ...], vocabulary: int) -> None:
        super().__init__(network.architecture, network.formats, network.low_ranks)
        self.summed, self.vocabulary = summed, vocabulary

    def embed(self, table: Tensor, tokens: Tensor) -> Tensor:
        first = declare(self, _FIRST_TOKEN, ArraySpec((), np.dtype(np.int32)))
        return replicated_all_reduce(ops.gather(table, tokens - first, zero_OOR=True))

    def new_block(self) -> Module:
        block = super().new_block()
        for role in self.summed:
            block[role].amend = partial(_summed, self.low_ranks.get(role))
        return block

    def build(self, tokens: Tensor, start: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        logits, *cache = super().build(tokens, start, *past)
        return replicated_all_gather(logits, axis=1)[:, : self.vocabulary], *cache


def _summed(low_rank: LowRank | None, projection: Projection, x: Tensor, y: Tensor) -> Tensor:
    return replicated_all_reduce(low_rank(projection, x, y) if low_rank else y)
