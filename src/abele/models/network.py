"""An architecture with its weights, as a module and its variables."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

import popxl
from abele._tensor_file import ArraySpec
from abele.models import programs
from abele.models.architecture import Architecture, Formats
from abele.models.layers import Table
from abele.models.low_rank import LowRank
from abele.weights.formats import Float32
from popxl import Tensor, ops
from popxl_addons import Module, NamedTensors


class Transformer(Module):
    """From `(tokens, start, *cache)` to `(logits, *cache)`.

    `tokens` is int32 `(T,)`, the first at position `start`, and `logits` is `(T, vocabulary)`.
    `cache` is empty, or the keys and the values of `attention.attend`.
    """

    def __init__(
        self, architecture: Architecture, formats: Formats, low_ranks: Mapping[str, LowRank]
    ) -> None:
        super().__init__()
        self.architecture, self.formats, self.low_ranks = architecture, formats, low_ranks
        self.embedding = Table(formats["embedding"], architecture.vocabulary, architecture.width)
        self.positions = architecture.positions(formats)
        self.norm = architecture.final_norm()
        if not architecture.is_tied:
            self.head = Table(formats["head"], architecture.vocabulary, architecture.width)

    def build(self, tokens: Tensor, start: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        table, cache = self.embedding(), list(past)
        x, *position = self.positions(self.embed(table, tokens), start)
        factories, block = self.new_block().create_graph(x, position, start, start, cache)
        for layer in range(self.architecture.layers):
            weights = self.add_variable_inputs(f"layers.{layer}", factories, overwrite=True)
            x, *cache = block.bind(weights).call(x, *position, popxl.constant(layer), start, *cache)
        return self.norm(x) @ (table if self.architecture.is_tied else self.head()).T, *cache

    def embed(self, table: Tensor, tokens: Tensor) -> Tensor:
        return ops.gather(table, tokens)

    def new_block(self) -> Module:
        block = self.architecture.block(self.formats)
        for role, low_rank in self.low_ranks.items():
            block[role].amend = low_rank
        return block


@dataclass(frozen=True)
class Network:
    """What a program needs to run a model. `array` gives the weights by the names of their variables.

    `low_ranks` are an adapter's additions to the projections of every layer, by their roles.
    """

    architecture: Architecture
    formats: Formats
    array: Callable[[str], np.ndarray]
    int8_activations: bool = False
    low_ranks: Mapping[str, LowRank] = field(default_factory=dict)

    @property
    def is_quantised(self) -> bool:
        return any(stored_as != Float32() for stored_as in self.formats.values())

    @property
    def weight_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.arrays().values())

    def arrays(self) -> dict[str, ArraySpec]:
        """The variables of `module`."""
        specs = self.architecture.arrays(self.formats)
        for layer in range(self.architecture.layers):
            for role, low_rank in self.low_ranks.items():
                specs |= {f"layers.{layer}.{role}.{part}": spec for part, spec in low_rank.parts().items()}
        return specs

    def module(self) -> Module:
        return Transformer(self.architecture, self.formats, self.low_ranks)

    def new_ir(self) -> popxl.Ir:
        """An Ir with the replicas that `module` runs on."""
        return popxl.Ir()

    def variables(self) -> NamedTensors:
        """Those of `module`, made in the current Ir."""
        return programs.variables(self.arrays(), self.array)
