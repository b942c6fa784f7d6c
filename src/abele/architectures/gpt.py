"""What the GPT families share: LayerNorm, a key head for each query head, and an MLP with no gate."""

from collections.abc import Iterable, Sequence

from abele.architectures.architecture import Architecture
from abele.architectures.attention import Attend
from abele.architectures.describing import fanning_in, fanning_out
from abele.architectures.layers import Activation, Layer, layer_norm, split_heads
from abele.errors import AbeleError
from abele.weights.spec import WeightSpec
from popxl import Tensor

# The names that Llama's configuration has for GPT-2's settings.
GPT_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


class Gpt(Architecture):
    activation: Activation

    def share_width(self, width: int, heads: int) -> None:
        if width % heads:
            raise AbeleError(f"{self.config.source} cannot share a width of {width} among {heads} heads.")
        self.width, self.heads, self.kv_heads, self.head_width = width, heads, heads, width // heads

    def mlp_weights(self, up: str, down: str, transposed: bool = False) -> Iterable[WeightSpec]:
        inner, units = self.inner_width, self.by_channels
        yield from fanning_out("up", {up: inner}, self.width, units, bias=True, transposed=transposed)
        yield from fanning_in("down", down, inner, self.width, units, bias=True, transposed=transposed)

    def block(self, x: Tensor, layer: Layer, attend: Attend) -> Tensor:
        x = x + self.self_attention(self.norm(x, layer, "attention_norm"), layer, attend)
        return x + self.mlp(self.norm(x, layer, "mlp_norm"), layer)

    def norm(self, x: Tensor, layer: Layer, role: str) -> Tensor:
        return layer_norm(x, layer.vector(f"{role}.weight"), layer.vector(f"{role}.bias"), self.epsilon)

    def self_attention(self, x: Tensor, layer: Layer, attend: Attend) -> Tensor:
        return layer.project("output", attend(*self.split_qkv(layer.project("qkv", x))))

    def split_qkv(self, qkv: Tensor) -> Sequence[Tensor]:
        return split_heads(qkv, self.head_width, 1)

    def mlp(self, x: Tensor, layer: Layer) -> Tensor:
        return layer.project("down", self.activation(layer.project("up", x)))
