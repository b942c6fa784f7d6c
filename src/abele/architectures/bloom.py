"""BLOOM: ALiBi in place of positions, and a norm after the embedding."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from abele.architectures.attention import Attend, AttentionSpec
from abele.architectures.describing import fanning_in, fanning_out, norm
from abele.architectures.gpt import Gpt
from abele.architectures.layers import Layer, split_each_head
from abele.config import Config
from abele.weights.spec import WeightSpec
from popxl import Tensor, ops


class Bloom(Gpt):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {"tie_word_embeddings": True}
    ALIASES: ClassVar[Mapping[str, str]] = {
        "n_embed": "hidden_size",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }

    def read_sizes(self, config: Config) -> None:
        self.share_width(config.get("hidden_size", int), config.get("n_head", int))
        self.vocabulary = config.get("vocab_size", int)
        self.inner_width = 4 * self.width
        self.layers = config.get("n_layer", int)
        # ALiBi sets no limit of its own, so this is the length that the model was trained on.
        self.context = config.get("seq_length", int, 2048)
        self.epsilon = config.get("layer_norm_epsilon", float, 1e-5)
        self.activation = ops.gelu
        self.adds_to_normed = config.get("apply_residual_connection_post_layernorm", bool, False)
        if config.get("pretraining_tp", int, 1) > 1:
            # transformers then leaves out two biases of each block.
            config.refuse("slow_but_exact")

    def layer_attention(self) -> Sequence[AttentionSpec]:
        # Heads past a power of two take the slopes halfway between the others' (arXiv 2108.12409).
        whole = 1 << (self.heads.bit_length() - 1)
        steps = [*range(1, whole + 1), *(index + 0.5 for index in range(self.heads - whole))]
        slopes = tuple(2 ** (-8 * step / whole) for step in steps)
        return [AttentionSpec(self.head_width**-0.5, alibi_slopes=slopes)] * self.layers

    def outer_weights(self) -> Iterable[WeightSpec]:
        yield from self.tables("transformer.word_embeddings")
        yield from norm("embedding_norm", "transformer.word_embeddings_layernorm", self.width, bias=True)
        yield from norm("norm", "transformer.ln_f", self.width, bias=True)

    def layer_weights(self, index: int) -> Iterable[WeightSpec]:
        at, width, heads = f"transformer.h.{index}", self.width, self.by_heads
        yield from norm("attention_norm", f"{at}.input_layernorm", width, bias=True)
        yield from fanning_out(
            "qkv", {f"{at}.self_attention.query_key_value": 3 * width}, width, heads, bias=True
        )
        yield from fanning_in("output", f"{at}.self_attention.dense", width, width, heads, bias=True)
        yield from norm("mlp_norm", f"{at}.post_attention_layernorm", width, bias=True)
        yield from self.mlp_weights(f"{at}.mlp.dense_h_to_4h", f"{at}.mlp.dense_4h_to_h")

    def split_qkv(self, qkv: Tensor) -> Sequence[Tensor]:
        return split_each_head(qkv, self.head_width)

    def embed(self, tokens: Tensor, positions: Tensor, layer: Layer) -> Tensor:
        return self.norm(layer.lookup("embedding", tokens), layer, "embedding_norm")

    def block(self, x: Tensor, layer: Layer, attend: Attend) -> Tensor:
        h = self.norm(x, layer, "attention_norm")
        x = (h if self.adds_to_normed else x) + self.self_attention(h, layer, attend)
        h = self.norm(x, layer, "mlp_norm")
        return (h if self.adds_to_normed else x) + self.mlp(h, layer)
