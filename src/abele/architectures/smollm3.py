"""SmolLM3: Llama in which every fourth layer has no RoPE."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from abele.architectures.attention import AttentionSpec, layer_windows
from abele.architectures.llama import Llama


class SmolLm3(Llama):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
        "rope_theta": 2_000_000.0,
        "no_rope_layer_interval": 4,
    }

    def layer_attention(self) -> Sequence[AttentionSpec]:
        config, rope = self.config, self.rope()
        if "no_rope_layers" in config:
            # Despite the name, a 1 means that the layer has RoPE.
            turns = config.entries("no_rope_layers", self.layers, 0, 1)
        else:
            turns = [(layer + 1) % config.get("no_rope_layer_interval", int) for layer in range(self.layers)]
        slides = config.get("use_sliding_window", bool, False)
        windows = layer_windows(config, self.layers, lambda layer: slides and not turns[layer])
        return [
            AttentionSpec(self.head_width**-0.5, rope if has_rope else None, window)
            for has_rope, window in zip(turns, windows, strict=True)
        ]
