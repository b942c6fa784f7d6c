"""What kind of attention a layer has."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from abele.architectures.rope import Rope
from abele.config import Config
from abele.errors import AbeleError
from popxl import Tensor

# From queries `(T, heads, D)`, and keys and values `(T, kv_heads, D)`, to `(T, heads * D)`. It applies RoPE.
Attend: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class AttentionSpec:
    """Causal attention.

    Attributes:
        scale: What the product of a query and a key is multiplied by.
        window: How many tokens a query sees, with its own; None for all.
        soft_cap: The scaled product becomes `soft_cap * tanh(product / soft_cap)`.
        alibi_slopes: For each head, what its scores lose for each token of distance.
    """

    scale: float
    rope: Rope | None = None
    window: int | None = None
    soft_cap: float | None = None
    alibi_slopes: tuple[float, ...] = ()


def layer_windows(config: Config, layers: int, slides: Callable[[int], bool]) -> list[int | None]:
    """Each layer's window. Which layers have one is in layer_types, or else is decided by `slides`."""
    window = config.optional("sliding_window", int)
    if "layer_types" not in config:
        return [window if slides(layer) else None for layer in range(layers)]
    kinds = config.entries("layer_types", layers, "full_attention", "sliding_attention")
    if window is None and "sliding_attention" in kinds:
        raise AbeleError(
            f"layer_types in {config.source} has sliding attention, but no sliding_window is on."
        )
    return [window if kind == "sliding_attention" else None for kind in kinds]
