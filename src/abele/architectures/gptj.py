"""GPT-J: attention beside the MLP, behind one norm, and RoPE on neighbouring values of part of a head."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from abele.architectures.architecture import HEAD
from abele.architectures.attention import Attend, AttentionSpec
from abele.architectures.describing import fanning_in, fanning_out, norm, vector
from abele.architectures.gpt import Gpt
from abele.architectures.gpt2 import Gpt2
from abele.architectures.layers import Layer
from abele.architectures.rope import Rope, plain_frequencies
from abele.errors import AbeleError
from abele.weights.spec import WeightSpec
from popxl import Tensor


class GptJ(Gpt2):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        "n_positions": 2048,
        "activation_function": "gelu_new",
        "rotary_dim": 64,
    }

    embed = Gpt.embed

    def layer_attention(self) -> Sequence[AttentionSpec]:
        rotated = self.config.get("rotary_dim", int, self.width)
        if rotated % 2 or rotated > self.head_width:
            raise AbeleError(
                f"rotary_dim in {self.config.source} must be even and at most {self.head_width}, "
                f"not {rotated}."
            )
        rope = Rope(tuple(plain_frequencies(10_000.0, rotated)), interleaved=True)
        return [AttentionSpec(self.head_width**-0.5, rope)] * self.layers

    def outer_weights(self) -> Iterable[WeightSpec]:
        yield from self.tables("transformer.wte")
        yield from norm("norm", "transformer.ln_f", self.width, bias=True)
        yield vector("logit_bias", f"{HEAD}.bias", self.vocabulary)

    def layer_weights(self, index: int) -> Iterable[WeightSpec]:
        at, width = f"transformer.h.{index}", self.width
        yield from norm("attention_norm", f"{at}.ln_1", width, bias=True)
        yield from fanning_out(
            "qkv", {f"{at}.attn.{part}_proj": width for part in "qkv"}, width, self.by_heads
        )
        yield from fanning_in("output", f"{at}.attn.out_proj", width, width, self.by_heads)
        yield from self.mlp_weights(f"{at}.mlp.fc_in", f"{at}.mlp.fc_out")

    def block(self, x: Tensor, layer: Layer, attend: Attend) -> Tensor:
        h = self.norm(x, layer, "attention_norm")
        return x + self.self_attention(h, layer, attend) + self.mlp(h, layer)

    def head(self, x: Tensor, layer: Layer) -> Tensor:
        return super().head(x, layer) + layer.vector("logit_bias")
