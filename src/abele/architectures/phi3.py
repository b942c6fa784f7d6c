"""Phi-3 and Phi-4: Llama with fused projections, partial RoPE and LongRoPE."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from abele.architectures.describing import fanning_in, fanning_out
from abele.architectures.llama import Llama
from abele.architectures.rope import Rope, rope_from, rope_settings
from abele.config import Config
from abele.weights.spec import WeightSpec


class Phi3(Llama):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }
    BIASES: ClassVar[Mapping[str, str]] = {}
    PUBLISHED_CODE = ("configuration_phi3.Phi3Config", "modeling_phi3.Phi3ForCausalLM")

    def rope(self) -> Rope:
        settings = rope_settings(self.config)
        # The first releases gave LongRoPE these names.
        if settings.one_of("rope_type", "default", "longrope", "su", "yarn") != "default":
            settings = Config({**settings.values, "rope_type": "longrope"}, settings.source)
        return rope_from(settings, self.head_width, self.stated_context, partial=True)

    def windows(self) -> Sequence[int | None]:
        return [self.config.optional("sliding_window", int)] * self.layers

    def qkv_weights(self, at: str) -> Iterable[WeightSpec]:
        sections = tuple(heads * self.head_width for heads in (self.heads, self.kv_heads, self.kv_heads))
        return fanning_out(
            "qkv", {f"{at}.qkv_proj": sum(sections)}, self.width, self.by_heads, sections=sections
        )

    def mlp_weights(self, at: str, index: int) -> Iterable[WeightSpec]:
        inner, units = self.inner_width, self.by_channels
        fused = {f"{at}.mlp.gate_up_proj": 2 * inner}
        yield from fanning_out("gate_up", fused, self.width, units, sections=(inner, inner))
        yield from fanning_in("down", f"{at}.mlp.down_proj", inner, self.width, units)
