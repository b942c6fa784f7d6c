"""Mistral: Llama with a sliding window and no biases."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from abele.architectures.attention import layer_windows
from abele.architectures.llama import Llama


class Mistral(Llama):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }
    BIASES: ClassVar[Mapping[str, str]] = {}

    def windows(self) -> Sequence[int | None]:
        return layer_windows(self.config, self.layers, lambda layer: True)
