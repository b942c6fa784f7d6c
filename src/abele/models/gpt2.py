"""GPT-2."""

from abele.errors import AbeleError
from abele.models.architecture import Architecture, Formats, Origin
from abele.models.attention import attend
from abele.models.config import Config
from abele.models.layers import LayerNorm, Projection, declare_matrix, positions_from
from popxl import Tensor, ops
from popxl_addons import Module


class Gpt2(Architecture):
    def __init__(self, config: Config) -> None:
        self.vocabulary = config.get("vocab_size", int)
        self.width = config.get("n_embd", int)
        self.inner_width = config.get("n_inner", int, 4 * self.width)
        self.layers = config.get("n_layer", int)
        self.heads = self.kv_heads = config.get("n_head", int)
        self.head_width, spare = divmod(self.width, self.kv_heads)
        if spare:
            raise AbeleError(
                f"{config.source} cannot share a width of {self.width} among {self.kv_heads} heads."
            )
        self.context = config.get("n_positions", int, 1024)
        self.epsilon = config.get("layer_norm_epsilon", float, 1e-5)
        self.is_tied = config.get("tie_word_embeddings", bool, True)
        config.one_of("activation_function", "gelu_new", "gelu_pytorch_tanh")
        config.one_of("scale_attn_weights", True)
        config.one_of("scale_attn_by_inverse_layer_idx", False)
        config.one_of("add_cross_attention", False)

    def origins(self) -> dict[str, Origin]:
        width, inner, queries = self.width, self.inner_width, self.heads * self.head_width
        origins = {
            "embedding": Origin({"transformer.wte.weight": (self.vocabulary, width)}),
            "positions": Origin({"transformer.wpe.weight": (self.context, width)}),
        }
        norms = {"norm": "transformer.ln_f"}
        for layer in range(self.layers):
            ours, theirs = f"layers.{layer}", f"transformer.h.{layer}"
            norms |= {f"{ours}.attention_norm": f"{theirs}.ln_1", f"{ours}.mlp_norm": f"{theirs}.ln_2"}
            for name, piece, shape in (
                ("qkv", "attn.c_attn", (3 * queries, width)),
                ("output", "attn.c_proj", (width, queries)),
                ("up", "mlp.c_fc", (inner, width)),
                ("down", "mlp.c_proj", (width, inner)),
            ):
                origins[f"{ours}.{name}"] = Origin({f"{theirs}.{piece}.weight": shape}, transposed=True)
                origins[f"{ours}.{name}.bias"] = Origin({f"{theirs}.{piece}.bias": shape[:1]})
        for ours, theirs in norms.items():
            origins |= {
                f"{ours}.{part}": Origin({f"{theirs}.{part}": (width,)}) for part in ("weight", "bias")
            }
        return origins | self.head_origin()

    def positions(self, formats: Formats) -> Module:
        return _Positions(self, formats)

    def block(self, formats: Formats) -> Module:
        return _Block(self, formats)

    def final_norm(self) -> Module:
        return LayerNorm(self.epsilon)


class _Positions(Module):
    def __init__(self, size: Gpt2, formats: Formats) -> None:
        super().__init__()
        self.size, self.stored_as = size, formats["positions"]

    def build(self, x: Tensor, start: Tensor) -> tuple[Tensor, ...]:
        table = declare_matrix(self, self.stored_as, self.size.context, self.size.width)
        # The padding of a prompt can reach past the context.
        return (x + ops.gather(table, positions_from(start, x.shape[0]), zero_OOR=True),)


class _Block(Module):
    def __init__(self, size: Gpt2, formats: Formats) -> None:
        super().__init__()
        self.size = size
        self.attention_norm = LayerNorm(size.epsilon)
        self.qkv = Projection(formats["qkv"], 3 * size.heads * size.head_width, bias=True)
        self.output = Projection(formats["output"], size.width, bias=True)
        self.mlp_norm = LayerNorm(size.epsilon)
        self.up = Projection(formats["up"], size.inner_width, bias=True)
        self.down = Projection(formats["down"], size.width, bias=True)

    def build(
        self, x: Tensor, position: list[Tensor], layer: Tensor, start: Tensor, cache: list[Tensor]
    ) -> tuple[Tensor, ...]:
        heads = self.qkv(self.attention_norm(x)).reshape((x.shape[0], -1, self.size.head_width))
        attended, cache = attend(heads, self.size.kv_heads, position, layer, start, cache)
        x = x + self.output(attended)
        return x + self.down(ops.gelu(self.up(self.mlp_norm(x)))), *cache
