"""A model with the adapter that training changes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self, TypeAlias

import numpy as np

from abele.adapters.lora import Adapter, Lora
from abele.network.network import Network
from abele.weights.spec import Kind

Arrays: TypeAlias = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Trainable:
    """A frozen `network`, and the term to train on each projection that all its blocks have, by its role.

    Training holds the factors stacked over the blocks, by such names as "qkv.lora_a".
    """

    network: Network
    terms: Mapping[str, Lora]

    @classmethod
    def of(cls, network: Network, rank: int, alpha: float) -> Self:
        blocks = [network.architecture.weights_of(layer) for layer in range(network.architecture.layers)]
        specs = (
            s for s in blocks[0].values() if s.kind is Kind.PROJECTION and all(s.role in b for b in blocks)
        )
        return cls(network, {spec.role: Lora.of(spec, rank, alpha / rank) for spec in specs})

    def zeros(self) -> dict[str, np.ndarray]:
        """The stacks of an adapter that has no effect."""
        return {
            f"{role}.{part}": np.zeros((self.network.architecture.layers, *shape), dtype)
            for role, lora in self.terms.items()
            for part, (shape, dtype) in lora.parts().items()
        }

    def adapter(self, stacks: Arrays) -> Adapter:
        layers = range(self.network.architecture.layers)
        terms = {f"layers.{layer}.{role}": lora for layer in layers for role, lora in self.terms.items()}
        return Adapter(
            terms, {f"layers.{n}.{name}": stack[n] for n in layers for name, stack in stacks.items()}
        )
