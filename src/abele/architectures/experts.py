"""A mixture of experts: an MLP of which each token uses a few copies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

import popxl
from abele.architectures.layers import Activation, Layer, gated
from abele.config import Config
from abele.errors import AbeleError
from abele.weights.spec import Kind, Piece, Split, Units, WeightSpec
from popxl import Tensor, ops

_MOST_EXPERTS = 4096


@dataclass(frozen=True)
class Experts:
    """`count` gated MLPs, of which a router picks `chosen` for each token.

    Their results are weighted by the router's softmax, over the chosen if `renormalised` and else over all.
    """

    count: int
    chosen: int
    width: int
    inner_width: int
    renormalised: bool

    @classmethod
    def read(cls, config: Config, width: int, inner_width: int, renormalised: bool = True) -> Self:
        count, chosen = config.get("num_local_experts", int), config.get("num_experts_per_tok", int)
        if not chosen <= count <= _MOST_EXPERTS:
            raise AbeleError(
                f"{config.source} chooses {chosen} of {count} experts. There must be at least as many as "
                f"are chosen, and at most {_MOST_EXPERTS}."
            )
        return cls(count, chosen, width, inner_width, renormalised)

    def router_weight(self, *names: str) -> WeightSpec:
        first, *others = ((Piece(name, (self.count, self.width)),) for name in names)
        return WeightSpec("router", Kind.ROUTER, first, tuple(others))

    def apart(self, at: str, gate: str, up: str, down: str) -> Sequence[tuple[Piece, ...]]:
        """The pieces of both matrices in a checkpoint that has a module for each expert."""
        widening, narrowing = (self.inner_width, self.width), (self.width, self.inner_width)
        return [
            tuple(Piece(f"{at}.{n}.{module}.weight", shape) for n in range(self.count) for module in modules)
            for modules, shape in (((gate, up), widening), ((down,), narrowing))
        ]

    def stacked(self, gate_up: str, down: str) -> Sequence[tuple[Piece, ...]]:
        """The pieces of both matrices in a checkpoint that has one tensor for each."""
        return [
            (Piece(gate_up, (self.count, 2 * self.inner_width, self.width)),),
            (Piece(down, (self.count, self.width, self.inner_width)),),
        ]

    def weights(self, *forms: Sequence[tuple[Piece, ...]]) -> list[WeightSpec]:
        """Both matrices, which a checkpoint holds in one of these `forms`."""
        inner, units = self.inner_width, Units("expert channels", self.inner_width)
        splits = {
            "experts_gate_up": Split(0, units, (inner,) * 2 * self.count),
            "experts_down": Split(1, units, (inner,)),
        }
        return [
            WeightSpec(role, Kind.EXPERTS, pieces, tuple(others), split=split, experts=self.count)
            for (role, split), pieces, *others in zip(splits.items(), *forms, strict=True)
        ]

    def __call__(self, x: Tensor, layer: Layer, activation: Activation) -> Tensor:
        tokens, scores = x.shape[0], layer.project("router", x)
        if self.renormalised:
            best, experts = ops.topk(scores, self.chosen, axis=1, largest=True, sorted=True)
            shares = ops.softmax(best, axis=1)
        else:
            shares, experts = ops.topk(
                ops.softmax(scores, axis=1), self.chosen, axis=1, largest=True, sorted=True
            )
        experts = ops.cast(experts, popxl.int32).reshape((-1,))
        copies = x.reshape((tokens, 1, -1)) * popxl.constant(np.ones((self.chosen, 1), np.float32))
        hidden = gated(
            layer.project_routed("experts_gate_up", copies.reshape((-1, self.width)), experts), activation
        )
        results = layer.project_routed("experts_down", hidden, experts).reshape((tokens, self.chosen, -1))
        return ops.sum(results * shares.reshape((tokens, self.chosen, 1)), axis=1)
