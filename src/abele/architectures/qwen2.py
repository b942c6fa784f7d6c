"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from abele.architectures.attention import layer_windows
from abele.architectures.llama import Llama
from abele.config import Config


class Qwen2(Llama):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }

    def has_bias(self, part: str) -> bool:
        return part == "qkv"

    def windows(self) -> Sequence[int | None]:
        return switched_windows(self.config, self.layers)


def switched_windows(config: Config, layers: int) -> Sequence[int | None]:
    """With use_sliding_window, the layers after the first max_window_layers have a window."""
    if not config.get("use_sliding_window", bool, False):
        config = Config({**config.values, "sliding_window": None}, config.source)
    return layer_windows(config, layers, lambda layer: layer >= config.whole_number("max_window_layers"))
