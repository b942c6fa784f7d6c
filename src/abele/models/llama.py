"""Llama, and Mistral and Qwen2, which differ from it only in their settings."""

from abele.errors import AbeleError
from abele.models import rotary
from abele.models.architecture import Architecture, Formats, Origin
from abele.models.attention import attend
from abele.models.config import Config
from abele.models.layers import Projection, RmsNorm
from popxl import Tensor, ops
from popxl_addons import Module


class Llama(Architecture):
    def __init__(self, config: Config) -> None:
        self.vocabulary = config.get("vocab_size", int)
        self.width = config.get("hidden_size", int)
        self.inner_width = config.get("intermediate_size", int)
        self.layers = config.get("num_hidden_layers", int)
        self.heads = config.get("num_attention_heads", int)
        self.kv_heads = config.get("num_key_value_heads", int, self.heads)
        self.head_width = config.get("head_dim", int, self.width // self.heads)
        if self.heads % self.kv_heads or self.head_width % 2:
            raise AbeleError(
                f"{config.source} has {self.heads} heads of width {self.head_width} over {self.kv_heads} "
                "key heads. The width must be even, and the heads a multiple of the key heads."
            )
        self.epsilon = config.get("rms_norm_eps", float, 1e-6)
        self.is_tied = config.get("tie_word_embeddings", bool, False)
        self.angles = rotary.frequencies(config, self.head_width)
        config.one_of("hidden_act", "silu", "swish")

        family = config.get("model_type", str)
        self.output_bias = family == "llama" and config.get("attention_bias", bool, False)
        self.qkv_bias = self.output_bias or family == "qwen2"
        self.mlp_bias = family == "llama" and config.get("mlp_bias", bool, False)
        self.context = config.get("max_position_embeddings", int, 2048)
        if family == "mistral" or config.get("use_sliding_window", bool, False):
            # Within one window, sliding attention is plain attention.
            self.context = min(self.context, config.get("sliding_window", int, self.context))

    def origins(self) -> dict[str, Origin]:
        width, inner = self.width, self.inner_width
        queries, keys = self.heads * self.head_width, self.kv_heads * self.head_width
        projections = {
            "qkv": (
                {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys},
                width,
                self.qkv_bias,
            ),
            "output": ({"self_attn.o_proj": width}, queries, self.output_bias),
            "gate_up": ({"mlp.gate_proj": inner, "mlp.up_proj": inner}, width, self.mlp_bias),
            "down": ({"mlp.down_proj": width}, inner, self.mlp_bias),
        }
        origins = {"embedding": Origin({"model.embed_tokens.weight": (self.vocabulary, width)})}
        for layer in range(self.layers):
            ours, theirs = f"layers.{layer}", f"model.layers.{layer}"
            for name, norm in (("attention_norm", "input"), ("mlp_norm", "post_attention")):
                origins[f"{ours}.{name}.weight"] = Origin({f"{theirs}.{norm}_layernorm.weight": (width,)})
            for name, (outputs, inputs, has_bias) in projections.items():
                origins[f"{ours}.{name}"] = Origin(
                    {f"{theirs}.{piece}.weight": (rows, inputs) for piece, rows in outputs.items()}
                )
                if has_bias:
                    origins[f"{ours}.{name}.bias"] = Origin(
                        {f"{theirs}.{piece}.bias": (rows,) for piece, rows in outputs.items()}
                    )
        origins["norm.weight"] = Origin({"model.norm.weight": (width,)})
        return origins | self.head_origin()

    def positions(self, formats: Formats) -> Module:
        return rotary.Rotation(self.angles)

    def block(self, formats: Formats) -> Module:
        return _Block(self, formats)

    def final_norm(self) -> Module:
        return RmsNorm(self.epsilon)


class _Block(Module):
    def __init__(self, size: Llama, formats: Formats) -> None:
        super().__init__()
        self.size = size
        self.attention_norm = RmsNorm(size.epsilon)
        self.qkv = Projection(
            formats["qkv"], (size.heads + 2 * size.kv_heads) * size.head_width, size.qkv_bias
        )
        self.output = Projection(formats["output"], size.width, size.output_bias)
        self.mlp_norm = RmsNorm(size.epsilon)
        self.gate_up = Projection(formats["gate_up"], 2 * size.inner_width, size.mlp_bias)
        self.down = Projection(formats["down"], size.width, size.mlp_bias)

    def build(
        self, x: Tensor, position: list[Tensor], layer: Tensor, start: Tensor, cache: list[Tensor]
    ) -> tuple[Tensor, ...]:
        size = self.size
        heads = self.qkv(self.attention_norm(x)).reshape((x.shape[0], -1, size.head_width))
        attended, cache = attend(heads, size.kv_heads, position, layer, start, cache)
        x = x + self.output(attended)
        gate, up = ops.split(self.gate_up(self.mlp_norm(x)), 2, axis=1)
        return x + self.down(ops.swish(gate) * up), *cache
