"""OLMo 2: norms after each half of a block rather than before, and QK norm across all the heads."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from abele.architectures.attention import Attend
from abele.architectures.describing import vector
from abele.architectures.layers import Layer
from abele.architectures.llama import Llama
from abele.weights.spec import WeightSpec
from popxl import Tensor, ops


class Olmo2(Llama):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {**Llama.DEFAULTS, "rms_norm_eps": 1e-5}
    NORMS: ClassVar[Mapping[str, str]] = {
        "post_attention_norm": "post_attention_layernorm",
        "post_mlp_norm": "post_feedforward_layernorm",
    }
    BIASES: ClassVar[Mapping[str, str]] = {"qkv": "attention_bias", "output": "attention_bias"}

    def qkv_weights(self, at: str) -> Iterable[WeightSpec]:
        yield from super().qkv_weights(at)
        for role, heads in (("q_norm", self.heads), ("k_norm", self.kv_heads)):
            yield vector(f"{role}.weight", f"{at}.{role}.weight", heads * self.head_width, self.by_heads)

    def block(self, x: Tensor, layer: Layer, attend: Attend) -> Tensor:
        x = x + self.norm(self.self_attention(x, layer, attend), layer, "post_attention_norm")
        return x + self.norm(self.mlp(x, layer), layer, "post_mlp_norm")

    def qkv(self, x: Tensor, layer: Layer) -> Sequence[Tensor]:
        q, k, v = super().qkv(x, layer)
        return (
            self._across(q, self.heads, layer, "q_norm"),
            self._across(k, self.kv_heads, layer, "k_norm"),
            v,
        )

    def _across(self, x: Tensor, heads: int, layer: Layer, role: str) -> Tensor:
        squares = layer.total(ops.sum(x * x, axis=(1, 2), keepdims=True))
        weight = layer.vector(f"{role}.weight").reshape(x.shape[1:])
        return x / ops.sqrt(squares / (heads * self.head_width) + self.epsilon) * weight
