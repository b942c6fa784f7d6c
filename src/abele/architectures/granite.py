"""Granite: Llama with four constant multipliers."""

from collections.abc import Sequence
from dataclasses import replace

from abele.architectures.attention import Attend, AttentionSpec
from abele.architectures.layers import Layer
from abele.architectures.llama import Llama
from abele.config import Config
from popxl import Tensor


class Granite(Llama):
    def read_sizes(self, config: Config) -> None:
        super().read_sizes(config)
        self.embedding_scale = config.get("embedding_multiplier", float, 1.0)
        self.attention_scale = config.get("attention_multiplier", float, 1.0)
        self.residual_scale = config.get("residual_multiplier", float, 1.0)
        self.logit_divisor = config.get("logits_scaling", float, 1.0)

    def layer_attention(self) -> Sequence[AttentionSpec]:
        return [replace(spec, scale=self.attention_scale) for spec in super().layer_attention()]

    def embed(self, tokens: Tensor, positions: Tensor, layer: Layer) -> Tensor:
        return layer.lookup("embedding", tokens) * self.embedding_scale

    def block(self, x: Tensor, layer: Layer, attend: Attend) -> Tensor:
        x = (
            x
            + self.self_attention(self.norm(x, layer, "attention_norm"), layer, attend) * self.residual_scale
        )
        return x + self.mlp(self.norm(x, layer, "mlp_norm"), layer) * self.residual_scale

    def head(self, x: Tensor, layer: Layer) -> Tensor:
        return super().head(x, layer) / self.logit_divisor
