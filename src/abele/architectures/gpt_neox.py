"""GPT-NeoX, which Pythia and Dolly are: attention beside the MLP, and RoPE on part of a head."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from abele.architectures.attention import Attend, AttentionSpec
from abele.architectures.describing import fanning_in, fanning_out, norm
from abele.architectures.gpt import Gpt
from abele.architectures.layers import Layer, activation_from, split_each_head
from abele.architectures.rope import rope_from, rope_settings
from abele.config import Config
from abele.weights.spec import WeightSpec
from popxl import Tensor


class GptNeoX(Gpt):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {"max_position_embeddings": 2048, "hidden_act": "gelu"}

    def read_sizes(self, config: Config) -> None:
        self.share_width(config.get("hidden_size", int), config.get("num_attention_heads", int))
        self.vocabulary = config.get("vocab_size", int)
        self.inner_width = config.get("intermediate_size", int)
        self.layers = config.get("num_hidden_layers", int)
        self.context = config.get("max_position_embeddings", int)
        self.epsilon = config.get("layer_norm_eps", float, 1e-5)
        self.activation = activation_from(config, "hidden_act")
        self.is_parallel = config.get("use_parallel_residual", bool, True)

    def layer_attention(self) -> Sequence[AttentionSpec]:
        config = self.config
        # This family has its own names for these at the top level, and ignores the usual ones there.
        older = {
            "rope_theta": config.get("rotary_emb_base", float, 10_000.0),
            "partial_rotary_factor": config.get("rotary_pct", float, 0.25),
        }
        settings = rope_settings(Config({**config.values, **older}, config.source))
        rope = rope_from(settings, self.head_width, self.context, partial=True)
        return [AttentionSpec(self.head_width**-0.5, rope)] * self.layers

    def outer_weights(self) -> Iterable[WeightSpec]:
        yield from self.tables("gpt_neox.embed_in", "embed_out")
        yield from norm("norm", "gpt_neox.final_layer_norm", self.width, bias=True)

    def layer_weights(self, index: int) -> Iterable[WeightSpec]:
        at, width, bias = (
            f"gpt_neox.layers.{index}",
            self.width,
            self.config.get("attention_bias", bool, True),
        )
        yield from norm("attention_norm", f"{at}.input_layernorm", width, bias=True)
        yield from fanning_out(
            "qkv", {f"{at}.attention.query_key_value": 3 * width}, width, self.by_heads, bias=bias
        )
        yield from fanning_in("output", f"{at}.attention.dense", width, width, self.by_heads, bias=bias)
        yield from norm("mlp_norm", f"{at}.post_attention_layernorm", width, bias=True)
        yield from self.mlp_weights(f"{at}.mlp.dense_h_to_4h", f"{at}.mlp.dense_4h_to_h")

    def split_qkv(self, qkv: Tensor) -> Sequence[Tensor]:
        return split_each_head(qkv, self.head_width)

    def block(self, x: Tensor, layer: Layer, attend: Attend) -> Tensor:
        attended = x + self.self_attention(self.norm(x, layer, "attention_norm"), layer, attend)
        return attended + self.mlp(self.norm(x if self.is_parallel else attended, layer, "mlp_norm"), layer)
