"""Gemma 2: norms before and after each half of a block, soft caps, and a window in every other layer."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from abele.architectures.attention import Attend, AttentionSpec, layer_windows
from abele.architectures.layers import Layer, rms_norm
from abele.architectures.llama import Llama
from abele.config import Config
from popxl import Tensor, ops


class Gemma2(Llama):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 256_000,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "final_logit_softcapping": 30.0,
        "attn_logit_softcapping": 50.0,
    }
    ACTIVATION_KEY = "hidden_activation"
    NORMS: ClassVar[Mapping[str, str]] = {
        "attention_norm": "input_layernorm",
        "post_attention_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "post_mlp_norm": "post_feedforward_layernorm",
    }
    BIASES: ClassVar[Mapping[str, str]] = {"qkv": "attention_bias", "output": "attention_bias"}

    def read_sizes(self, config: Config) -> None:
        super().read_sizes(config)
        config.refuse("use_bidirectional_attention")
        self.attention_scale = config.get("query_pre_attn_scalar", float) ** -0.5
        self.logit_cap = config.optional("final_logit_softcapping", float)

    def layer_attention(self) -> Sequence[AttentionSpec]:
        rope, cap = self.rope(), self.config.optional("attn_logit_softcapping", float)
        windows = layer_windows(self.config, self.layers, lambda layer: layer % 2 == 0)
        return [AttentionSpec(self.attention_scale, rope, window, cap) for window in windows]

    def embed(self, tokens: Tensor, positions: Tensor, layer: Layer) -> Tensor:
        return layer.lookup("embedding", tokens) * math.sqrt(self.width)

    def block(self, x: Tensor, layer: Layer, attend: Attend) -> Tensor:
        attended = self.self_attention(self.norm(x, layer, "attention_norm"), layer, attend)
        x = x + self.norm(attended, layer, "post_attention_norm")
        return x + self.norm(self.mlp(self.norm(x, layer, "mlp_norm"), layer), layer, "post_mlp_norm")

    def head(self, x: Tensor, layer: Layer) -> Tensor:
        logits = super().head(x, layer)
        return ops.tanh(logits / self.logit_cap) * self.logit_cap if self.logit_cap else logits

    def norm(self, x: Tensor, layer: Layer, role: str) -> Tensor:
        return rms_norm(x, layer.vector(f"{role}.weight") + 1, self.epsilon)
