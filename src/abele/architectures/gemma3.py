"""Gemma 3's text model: Gemma 2 with QK norm, and another RoPE in the layers that have a window."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from abele.architectures.attention import AttentionSpec, layer_windows
from abele.architectures.gemma2 import Gemma2
from abele.architectures.qwen3 import HeadNorms
from abele.architectures.rope import Rope, rope_from
from abele.config import Config
from abele.weights.spec import Piece


class Gemma3(HeadNorms, Gemma2):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Gemma2.DEFAULTS,
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
        "final_logit_softcapping": None,
        # transformers reads attn_logit_softcapping for this family, but never applies it.
        "attn_logit_softcapping": None,
        "sliding_window_pattern": 6,
        "rope_theta": 1_000_000.0,
        "rope_local_base_freq": 10_000.0,
    }

    def layer_attention(self) -> Sequence[AttentionSpec]:
        config, period = self.config, self.config.get("sliding_window_pattern", int)
        whole = self._rope("full_attention", "rope_theta", config.section("rope_scaling").values)
        local = self._rope("sliding_attention", "rope_local_base_freq", {})
        if "layer_types" not in config:
            # Which RoPE a layer has depends on its type, so a sliding layer needs its window.
            config.get("sliding_window", int)
        windows = layer_windows(config, self.layers, lambda layer: (layer + 1) % period != 0)
        return [AttentionSpec(self.attention_scale, local if w else whole, w) for w in windows]

    def _rope(self, kind: str, base: str, scaling: Mapping[str, Any]) -> Rope:
        own = self.config.section("rope_parameters").section(kind)
        values = {"rope_theta": self.config.get(base, float), **own.values, **scaling}
        settings = Config(values, own.source).with_defaults({"rope_type": values.get("type")})
        return rope_from(settings, self.head_width, self.stated_context)


class Gemma3WithVision(Gemma3):
    """The text model within a checkpoint that also reads images."""

    def __init__(self, config: Config) -> None:
        text = config.section("text_config")
        tied = config.get("tie_word_embeddings", bool, True)
        super().__init__(Config({**text.values, "tie_word_embeddings": tied}, text.source))

    def spellings(self, name: str) -> Sequence[str]:
        return f"language_model.{name}", f"model.language_model.{name.removeprefix('model.')}", name

    def module_names(self, piece: Piece) -> Sequence[str]:
        older, newer, text_only = self.spellings(piece.module)
        return newer, older, text_only

    def is_redundant(self, name: str) -> bool:
        return name.removeprefix("model.").startswith(("vision_tower.", "multi_modal_projector."))
