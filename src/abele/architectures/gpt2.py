"""GPT-2: learned positions, and matrices that are stored transposed."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from abele.architectures.attention import AttentionSpec
from abele.architectures.describing import fanning_in, fanning_out, norm, table
from abele.architectures.gpt import GPT_ALIASES, Gpt
from abele.architectures.layers import Layer, activation_from
from abele.config import Config
from abele.weights.spec import WeightSpec
from popxl import Tensor


class Gpt2(Gpt):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        "n_positions": 1024,
        "activation_function": "gelu_new",
        "tie_word_embeddings": True,
    }
    ALIASES = GPT_ALIASES

    def read_sizes(self, config: Config) -> None:
        self.share_width(config.get("n_embd", int), config.get("n_head", int))
        self.vocabulary = config.get("vocab_size", int)
        self.inner_width = config.get("n_inner", int, 4 * self.width)
        self.layers = config.get("n_layer", int)
        self.context = config.get("n_positions", int)
        self.epsilon = config.get("layer_norm_epsilon", float, 1e-5)
        self.activation = activation_from(config, "activation_function")

    def layer_attention(self) -> Sequence[AttentionSpec]:
        scale = self.head_width**-0.5 if self.config.get("scale_attn_weights", bool, True) else 1.0
        by_depth = self.config.get("scale_attn_by_inverse_layer_idx", bool, False)
        return [AttentionSpec(scale / (index + 1) if by_depth else scale) for index in range(self.layers)]

    def outer_weights(self) -> Iterable[WeightSpec]:
        yield from self.tables("transformer.wte")
        yield table("positions", "transformer.wpe", self.context, self.width)
        yield from norm("norm", "transformer.ln_f", self.width, bias=True)

    def layer_weights(self, index: int) -> Iterable[WeightSpec]:
        at, width, heads = f"transformer.h.{index}", self.width, self.by_heads
        yield from norm("attention_norm", f"{at}.ln_1", width, bias=True)
        fused = {f"{at}.attn.c_attn": 3 * width}
        yield from fanning_out("qkv", fused, width, heads, bias=True, transposed=True, sections=(width,) * 3)
        yield from fanning_in("output", f"{at}.attn.c_proj", width, width, heads, bias=True, transposed=True)
        yield from norm("mlp_norm", f"{at}.ln_2", width, bias=True)
        yield from self.mlp_weights(f"{at}.mlp.c_fc", f"{at}.mlp.c_proj", transposed=True)

    def embed(self, tokens: Tensor, positions: Tensor, layer: Layer) -> Tensor:
        return layer.lookup("embedding", tokens) + layer.lookup("positions", positions)
