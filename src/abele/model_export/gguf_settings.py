"""An architecture as the metadata of a GGUF file, if llama.cpp can run it as it is."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from abele.architectures.architecture import Architecture
from abele.architectures.attention import AttentionSpec
from abele.architectures.registry import architecture_of
from abele.architectures.rope import Rope, plain_frequencies
from abele.checkpoints.gguf.families import FAMILIES
from abele.checkpoints.gguf.settings import RENAMED, ROPE_TENSORS, config_from
from abele.config import Config
from abele.errors import AbeleError

_WITH_A_WINDOW = ("gemma2", "gemma3")
# The families in which llama.cpp reads each of `ROPE_TENSORS`.
_WITH_FACTORS = {"llama3": ("llama", "granite", "granitemoe"), "longrope": ("llama", "granite", "phi3")}
_PARTICULAR = {
    "granite": ("embedding_scale", "residual_scale", "logit_scale", "attention.scale"),
    "gemma": ("final_logit_softcapping",),
    "gemma2": ("attn_logit_softcapping",),
    "qwen3moe": ("expert_feed_forward_length",),
}


def metadata_of(architecture: Architecture, name: str) -> tuple[dict[str, Any], dict[str, list[float]]]:
    """The entries for the family `name`, and the `ROPE_TENSORS` that go with them."""
    size, settings = architecture, architecture.config.values
    window = min((layer.window for layer in size.attention if layer.window), default=None)
    epsilon = (
        "attention.layer_norm_epsilon" if FAMILIES[name].layer_norm else "attention.layer_norm_rms_epsilon"
    )
    own: dict[str, Any] = {
        # Within one window, sliding attention is plain attention.
        "context_length": size.context
        if name in _WITH_A_WINDOW
        else min(size.context, window or size.context),
        "embedding_length": size.width,
        "block_count": size.layers,
        "feed_forward_length": size.inner_width,
        "vocab_size": size.vocabulary,
        "attention.head_count": size.heads,
        "attention.head_count_kv": size.kv_heads,
        "attention.key_length": size.head_width,
        "attention.value_length": size.head_width,
        epsilon: size.epsilon,
    }
    for key in (key for family, keys in _PARTICULAR.items() if name.startswith(family) for key in keys):
        value = settings.get(RENAMED[key], 1.0)
        own |= {key: value if key.endswith("length") else float(value)} if value else {}
    if any(spec.experts > 1 for spec in size.weights.values()):
        own |= {key: settings[RENAMED[key]] for key in ("expert_count", "expert_used_count")}
    if name in _WITH_A_WINDOW and window:
        own["attention.sliding_window"] = window
    if name == "gptneox":
        own["use_parallel_residual"] = settings.get("use_parallel_residual", True)
    rope = next((a.rope for a in sorted(size.attention, key=lambda a: a.window is not None) if a.rope), None)
    if name == "gemma3" and window:
        local = next(a.rope for a in size.attention if a.window and a.rope)
        period = next((index + 1 for index, a in enumerate(size.attention) if not a.window), size.layers + 1)
        own |= {"rope.freq_base_swa": local.base, "attention.sliding_window_pattern": period}
    entries, factors = _rope_entries(rope, name) if rope else ({}, {})
    return {
        "general.architecture": name,
        **{f"{name}.{key}": x for key, x in (own | entries).items()},
    }, factors


def _rope_entries(rope: Rope, name: str) -> tuple[dict[str, Any], dict[str, list[float]]]:
    settings, rotated = rope.settings, 2 * len(rope.frequencies)
    entries: dict[str, Any] = {"rope.freq_base": rope.base, "rope.dimension_count": rotated}
    kind, plain = settings.get("rope_type", str, "default"), plain_frequencies(rope.base, rotated)
    if kind in ("linear", "yarn"):
        entries |= {"rope.scaling.type": kind, "rope.scaling.factor": float(plain[-1] / rope.frequencies[-1])}
    if kind == "yarn":
        entries["rope.scaling.factor"] = settings.get("factor", float, entries["rope.scaling.factor"])
        entries["rope.scaling.original_context_length"] = round(rope.context / entries["rope.scaling.factor"])
        betas = (key for key in ("beta_fast", "beta_slow") if key in settings)
        entries |= {f"rope.scaling.yarn_{key}": settings.get(key, float) for key in betas}
    if name not in _WITH_FACTORS.get(kind, ()):
        return entries, {}
    fixed, short, long = ROPE_TENSORS
    if not rope.switch:
        return entries, {fixed: (plain / rope.frequencies).tolist()}
    entries |= {
        "rope.scaling.original_context_length": rope.switch,
        "rope.scaling.attn_factor": rope.magnitude,
    }
    return entries, {
        short: (plain / rope.frequencies).tolist(),
        long: (plain / rope.long_frequencies).tolist(),
    }


def require_same(
    ours: Architecture,
    metadata: Mapping[str, Any],
    shapes: Mapping[str, tuple[int, ...]],
    factors: Mapping[str, list[float]],
) -> None:
    """Require that the file would be read as the same model."""
    theirs = architecture_of(Config(config_from(metadata, shapes, factors, "The GGUF file"), "The GGUF file"))
    if (difference := next(_differences(ours, theirs), None)) is not None:
        raise AbeleError(
            f"llama.cpp cannot run this model as it is: GGUF has no way to state its {difference}."
        )


def _differences(ours: Architecture, theirs: Architecture) -> Iterator[str]:
    for key, value in vars(ours).items():
        if key[0] != "_" and key not in ("config", "context", "is_tied", "attention", "weights"):
            other = getattr(theirs, key)
            if not (np.isclose(value, other) if isinstance(value, float) else value == other):
                yield key.replace("_", " ")
    yield from (
        f"weight {name}" for name in sorted(ours.weights.keys() ^ theirs.weights.keys()) if name != "head"
    )
    for index, pair in enumerate(zip(ours.attention, theirs.attention, strict=True)):
        first, second = (_numbers(attention, theirs.context) for attention in pair)
        for what in first:
            if len(first[what]) != len(second[what]) or not np.allclose(first[what], second[what], atol=0):
                yield f"{what} in layer {index}"


def _numbers(attention: AttentionSpec, context: int) -> dict[str, list[float]]:
    rope = attention.rope
    if rope and rope.switch and rope.switch >= context:
        rope = replace(rope, long_frequencies=(), switch=None)
    return {
        "attention scale": [attention.scale],
        "sliding window": [min(attention.window or context, context)],
        "soft cap": [attention.soft_cap or 0],
        "RoPE": [*rope.frequencies, *rope.long_frequencies, rope.magnitude, rope.switch or 0] if rope else [],
    }
