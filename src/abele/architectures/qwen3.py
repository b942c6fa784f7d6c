"""Qwen3: Llama with a norm on each query and key head."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from abele.architectures.describing import norm
from abele.architectures.layers import Layer
from abele.architectures.llama import Llama
from abele.architectures.qwen2 import Qwen2, switched_windows
from abele.weights.spec import WeightSpec
from popxl import Tensor


class HeadNorms(Llama):
    """QK norm, with one weight that all the heads share."""

    def qkv_weights(self, at: str) -> Iterable[WeightSpec]:
        yield from super().qkv_weights(at)
        for role in ("q_norm", "k_norm"):
            yield from norm(role, f"{at}.{role}", self.head_width)

    def qkv(self, x: Tensor, layer: Layer) -> Sequence[Tensor]:
        q, k, v = super().qkv(x, layer)
        return self.norm(q, layer, "q_norm"), self.norm(k, layer, "k_norm"), v


class Qwen3(HeadNorms):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {**Qwen2.DEFAULTS, "head_dim": 128}
    BIASES: ClassVar[Mapping[str, str]] = {"qkv": "attention_bias", "output": "attention_bias"}

    def windows(self) -> Sequence[int | None]:
        return switched_windows(self.config, self.layers)
