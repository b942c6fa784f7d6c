"""Qwen3-MoE: Qwen3 with a mixture of experts in most layers."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from abele.architectures.experts import Experts
from abele.architectures.layers import Layer
from abele.architectures.qwen3 import Qwen3
from abele.config import Config
from abele.weights.spec import WeightSpec
from popxl import Tensor


class Qwen3Moe(Qwen3):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "moe_intermediate_size": 768,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
    }
    ALIASES: ClassVar[Mapping[str, str]] = {"num_experts": "num_local_experts"}

    def read_sizes(self, config: Config) -> None:
        super().read_sizes(config)
        inner, renormalised = (
            config.get("moe_intermediate_size", int),
            config.get("norm_topk_prob", bool, False),
        )
        self.experts = Experts.read(config, self.width, inner, renormalised)

    def windows(self) -> Sequence[int | None]:
        slides = self.config.get("use_sliding_window", bool, False)
        return [self.config.optional("sliding_window", int) if slides else None] * self.layers

    def mlp_weights(self, at: str, index: int) -> Iterable[WeightSpec]:
        config, experts = self.config, self.experts
        if index in config.get("mlp_only_layers", list, []) or (index + 1) % config.get(
            "decoder_sparse_step", int, 1
        ):
            return super().mlp_weights(at, index)
        return experts.router_weight(f"{at}.mlp.gate.weight"), *experts.weights(
            experts.apart(f"{at}.mlp.experts", "gate_proj", "up_proj", "down_proj"),
            experts.stacked(f"{at}.mlp.experts.gate_up_proj", f"{at}.mlp.experts.down_proj"),
        )

    def mlp(self, x: Tensor, layer: Layer) -> Tensor:
        return self.experts(x, layer, self.activation) if "router" in layer else super().mlp(x, layer)
