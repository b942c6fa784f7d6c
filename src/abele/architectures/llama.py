"""Llama, which most other families vary."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from abele.architectures.architecture import Architecture
from abele.architectures.attention import Attend, AttentionSpec
from abele.architectures.describing import fanning_in, fanning_out, norm
from abele.architectures.layers import Layer, activation_from, gated, rms_norm, split_heads
from abele.architectures.rope import Rope, rope_from, rope_settings
from abele.config import Config
from abele.errors import AbeleError
from abele.weights.spec import WeightSpec
from popxl import Tensor


class Llama(Architecture):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {"max_position_embeddings": 2048}
    ACTIVATION_KEY = "hidden_act"
    # The module of each norm in a block.
    NORMS: ClassVar[Mapping[str, str]] = {
        "attention_norm": "input_layernorm",
        "mlp_norm": "post_attention_layernorm",
    }
    # The setting that gives a projection a bias. A family that leaves one out ignores that setting.
    BIASES: ClassVar[Mapping[str, str]] = {
        "qkv": "attention_bias",
        "output": "attention_bias",
        "mlp": "mlp_bias",
    }

    def read_sizes(self, config: Config) -> None:
        self.vocabulary = config.get("vocab_size", int)
        self.width = config.get("hidden_size", int)
        self.inner_width = config.get("intermediate_size", int)
        self.layers = config.get("num_hidden_layers", int)
        self.heads = config.get("num_attention_heads", int)
        self.kv_heads = config.get("num_key_value_heads", int, self.heads)
        self.head_width = config.get("head_dim", int, self.width // self.heads)
        if self.heads % self.kv_heads:
            raise AbeleError(
                f"{config.source} has {self.heads} heads, which is no multiple of its "
                f"{self.kv_heads} key heads."
            )
        self.epsilon = config.get("rms_norm_eps", float, 1e-6)
        self.activation = activation_from(config, self.ACTIVATION_KEY)

    @functools.cached_property
    def context(self) -> int:  # type: ignore[override]
        return max(self.stated_context, *(a.rope.context if a.rope else 0 for a in self.attention))

    @property
    def stated_context(self) -> int:
        return self.config.get("max_position_embeddings", int)

    def rope(self) -> Rope:
        return rope_from(rope_settings(self.config), self.head_width, self.stated_context)

    def windows(self) -> Sequence[int | None]:
        """The sliding window of each layer."""
        if "layer_types" in self.config:
            self.config.entries("layer_types", self.layers, "full_attention")
        return [None] * self.layers

    def layer_attention(self) -> Sequence[AttentionSpec]:
        rope = self.rope()
        return [AttentionSpec(self.head_width**-0.5, rope, window) for window in self.windows()]

    def has_bias(self, part: str) -> bool:
        return part in self.BIASES and self.config.get(self.BIASES[part], bool, False)

    def outer_weights(self) -> Iterable[WeightSpec]:
        return *self.tables("model.embed_tokens"), *norm("norm", "model.norm", self.width)

    def layer_weights(self, index: int) -> Iterable[WeightSpec]:
        at = f"model.layers.{index}"
        for role, module in self.NORMS.items():
            yield from norm(role, f"{at}.{module}", self.width)
        yield from self.qkv_weights(f"{at}.self_attn")
        queries, bias = self.heads * self.head_width, self.has_bias("output")
        yield from fanning_in(
            "output", f"{at}.self_attn.o_proj", queries, self.width, self.by_heads, bias=bias
        )
        yield from self.mlp_weights(at, index)

    def qkv_weights(self, at: str) -> Iterable[WeightSpec]:
        queries, keys = self.heads * self.head_width, self.kv_heads * self.head_width
        modules = {f"{at}.q_proj": queries, f"{at}.k_proj": keys, f"{at}.v_proj": keys}
        return fanning_out("qkv", modules, self.width, self.by_heads, bias=self.has_bias("qkv"))

    def mlp_weights(self, at: str, index: int) -> Iterable[WeightSpec]:
        inner, units, bias = self.inner_width, self.by_channels, self.has_bias("mlp")
        modules = {f"{at}.mlp.gate_proj": inner, f"{at}.mlp.up_proj": inner}
        yield from fanning_out("gate_up", modules, self.width, units, bias=bias)
        yield from fanning_in("down", f"{at}.mlp.down_proj", inner, self.width, units, bias=bias)

    def block(self, x: Tensor, layer: Layer, attend: Attend) -> Tensor:
        x = x + self.self_attention(self.norm(x, layer, "attention_norm"), layer, attend)
        return x + self.mlp(self.norm(x, layer, "mlp_norm"), layer)

    def norm(self, x: Tensor, layer: Layer, role: str) -> Tensor:
        return rms_norm(x, layer.vector(f"{role}.weight"), self.epsilon)

    def self_attention(self, x: Tensor, layer: Layer, attend: Attend) -> Tensor:
        return layer.project("output", attend(*self.qkv(x, layer)))

    def qkv(self, x: Tensor, layer: Layer) -> Sequence[Tensor]:
        return split_heads(layer.project("qkv", x), self.head_width, self.heads // self.kv_heads)

    def mlp(self, x: Tensor, layer: Layer) -> Tensor:
        return layer.project("down", gated(layer.project("gate_up", x), self.activation))
