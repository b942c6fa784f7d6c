"""Choosing the architecture that a configuration names."""

from abele.architectures import (
    bloom,
    gemma2,
    gemma3,
    gpt2,
    gpt_neox,
    gptj,
    granite,
    granite_moe,
    llama,
    mistral,
    mixtral,
    olmo2,
    phi3,
    qwen2,
    qwen3,
    qwen3_moe,
    smollm3,
)
from abele.architectures.architecture import Architecture
from abele.config import Config
from abele.errors import AbeleError
from popxl.extend import require_memory

# By the model_type in config.json.
ARCHITECTURES: dict[str, type[Architecture]] = {
    "bloom": bloom.Bloom,
    "gemma2": gemma2.Gemma2,
    "gemma3": gemma3.Gemma3WithVision,
    "gemma3_text": gemma3.Gemma3,
    "gpt2": gpt2.Gpt2,
    "gpt_neox": gpt_neox.GptNeoX,
    "gptj": gptj.GptJ,
    "granite": granite.Granite,
    "granitemoe": granite_moe.GraniteMoe,
    "llama": llama.Llama,
    "ministral": mistral.Mistral,
    "mistral": mistral.Mistral,
    "mixtral": mixtral.Mixtral,
    "olmo2": olmo2.Olmo2,
    "phi3": phi3.Phi3,
    "qwen2": qwen2.Qwen2,
    "qwen3": qwen3.Qwen3,
    "qwen3_moe": qwen3_moe.Qwen3Moe,
    "smollm3": smollm3.SmolLm3,
}
_MOST_LAYERS = 1000
# transformers acts on these whatever the family, and each would change the result.
_UNSUPPORTED = (
    *("per_layer_config", "attention_chunk_size", "num_kv_shared_layers", "kv_sharing_modes", "pruned_heads"),
    *("is_encoder_decoder", "add_cross_attention", "transformers_weights"),
)


def architecture_of(config: Config, bits: int = 0) -> Architecture:
    """The architecture that `config` describes, if Abele can run it as described.

    Memory must have room for `bits` for each weight, or as many as they are stored in if that is fewer.
    It is 0 if they are never all held at once.
    """
    kind = config.get("model_type", str)
    if kind not in ARCHITECTURES:
        supported = ", ".join(ARCHITECTURES)
        raise AbeleError(f"{config.source} is of type {kind!r}, which is not supported: only {supported}.")
    architecture = ARCHITECTURES[kind](config)
    for settings in (config, architecture.config):
        settings.refuse(*_UNSUPPORTED)
        settings.one_of("is_causal", True)
    _refuse_own_code(config, architecture)
    _check_size(architecture, bits)
    # Reads the remaining settings, so that a bad one is refused before any weights are fetched.
    architecture.attention  # noqa: B018
    return architecture


def _refuse_own_code(config: Config, architecture: Architecture) -> None:
    for key, code in config.section("auto_map").values.items():
        # A name may start with the repository that holds the code.
        if key != "AutoTokenizer" and str(code).rpartition("--")[2] not in architecture.PUBLISHED_CODE:
            raise AbeleError(
                f"auto_map in {config.source} names the model's own code, {code}, which is never run. "
                f"If that only copies transformers' {config.get('model_type', str)}, remove the setting."
            )


def _check_size(architecture: Architecture, bits: int) -> None:
    """A damaged configuration may claim any size, so this lists only one layer."""
    source, layers, settings = architecture.config.source, architecture.layers, architecture.config.values
    if (settings.get("dtype") or settings.get("torch_dtype")) in ("float16", "bfloat16"):
        bits = min(bits, 16)
    outer, first = list(architecture.outer_weights()), list(architecture.layer_weights(0))
    require_memory(max(spec.size // spec.experts for spec in first), f"One matrix of {source}")
    count = sum(spec.size for spec in outer) + layers * sum(spec.size for spec in first)
    require_memory(count * bits // 8, f"{source}, with {layers} layers in {bits} bits,")
    if layers > _MOST_LAYERS:
        raise AbeleError(f"{source} has {layers} layers, and the limit is {_MOST_LAYERS}.")
