"""Mixtral: Mistral with a mixture of experts for each MLP."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from abele.architectures.experts import Experts
from abele.architectures.layers import Layer
from abele.architectures.mistral import Mistral
from abele.config import Config
from abele.weights.spec import WeightSpec
from popxl import Tensor


class Mixtral(Mistral):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Mistral.DEFAULTS,
        "sliding_window": None,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1_000_000.0,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }
    ALIASES: ClassVar[Mapping[str, str]] = {"num_experts": "num_local_experts"}

    def read_sizes(self, config: Config) -> None:
        super().read_sizes(config)
        self.experts = Experts.read(config, self.width, self.inner_width)

    def windows(self) -> Sequence[int | None]:
        return [self.config.optional("sliding_window", int)] * self.layers

    def mlp_weights(self, at: str, index: int) -> Iterable[WeightSpec]:
        experts = self.experts
        yield experts.router_weight(f"{at}.block_sparse_moe.gate.weight", f"{at}.mlp.gate.weight")
        yield from experts.weights(
            experts.apart(f"{at}.block_sparse_moe.experts", "w1", "w3", "w2"),
            experts.stacked(f"{at}.mlp.experts.gate_up_proj", f"{at}.mlp.experts.down_proj"),
        )

    def mlp(self, x: Tensor, layer: Layer) -> Tensor:
        return self.experts(x, layer, self.activation)
