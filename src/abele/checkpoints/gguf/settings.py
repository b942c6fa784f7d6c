"""From a GGUF file's metadata to the config.json that means the same."""

from collections.abc import Mapping
from typing import Any

from abele.checkpoints.gguf.families import FAMILIES, MIXTRAL
from abele.config import Config
from abele.errors import AbeleError

# Metadata that is a setting of transformers under another name.
RENAMED = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_OTHERS = {
    *(
        "attention.layer_norm_epsilon",
        "attention.value_length",
        "attention.causal",
        "attention.sliding_window",
    ),
    *("attention.sliding_window_pattern", "use_parallel_residual", "vocab_size", "rope.scaling.finetuned"),
    *(
        "rope.freq_base",
        "rope.freq_base_swa",
        "rope.dimension_count",
        "rope.scaling.type",
        "rope.scale_linear",
    ),
    *("rope.scaling.factor", "rope.scaling.original_context_length", "rope.scaling.attn_factor"),
    *("rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow", "rope.scaling.yarn_truncate"),
    # llama.cpp writes the first of these and never reads it.
    *("rope.scaling.yarn_attn_factor", "attention.rope_pattern"),
}
_ONLY_FOR = {
    "granite": ("attention.scale", "embedding_scale", "residual_scale", "logit_scale"),
    "gemma": ("attn_logit_softcapping", "final_logit_softcapping", "rope.freq_base_swa"),
}
# llama.cpp knows Gemma's 27B models, which scale attention by another width, by their depth.
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")


def family_name(metadata: Mapping[str, Any], source: str) -> str:
    file = Config(metadata, source)
    file.one_of("general.type", "model")
    file.get("general.architecture", str)
    return file.one_of("general.architecture", *FAMILIES)


def config_from(
    metadata: Mapping[str, Any],
    shapes: Mapping[str, tuple[int, ...]],
    factors: Mapping[str, list[float]],
    source: str,
) -> dict[str, Any]:
    """`shapes` are those of the file's tensors, and `factors` the values of its `ROPE_TENSORS`."""
    name = family_name(metadata, source)
    own = Config(
        {key.removeprefix(f"{name}."): x for key, x in metadata.items() if key.startswith(f"{name}.")}, source
    )
    own.refuse(*sorted(own.values.keys() - RENAMED.keys() - _OTHERS))
    own.refuse(*(key for family, keys in _ONLY_FOR.items() if not name.startswith(family) for key in keys))
    own.one_of("attention.causal", True)
    # Such a file holds rotated weights.
    Config(metadata, source).refuse(*(key for key in metadata if key.startswith("prism.")))
    if "token_embd.weight" not in shapes:
        raise AbeleError(f"{source} lacks the tensor token_embd.weight.")
    width, heads = own.get("embedding_length", int), own.get("attention.head_count", int)
    head_width = own.get("attention.key_length", int, width // heads)
    own.one_of("attention.value_length", head_width)
    family = MIXTRAL if name == "llama" and own.values.get("expert_count") else FAMILIES[name]
    config = {
        "model_type": family.model_type,
        "architectures": [family.class_name],
        "vocab_size": shapes["token_embd.weight"][0],
        "tie_word_embeddings": "output.weight" not in shapes,
        "attention_bias": "blk.0.attn_output.bias" in shapes,
        "mlp_bias": "blk.0.ffn_down.bias" in shapes,
        "num_key_value_heads": heads,
        "head_dim": head_width,
        "max_position_embeddings": own.get("context_length", int),
        "sliding_window": None,
        **{theirs: own.values[ours] for ours, theirs in RENAMED.items() if own.values.get(ours)},
        "rope_parameters": _rope(own, factors, head_width),
    }
    return config | _particular(name, own, config)


def _rope(own: Config, factors: Mapping[str, list[float]], head_width: int) -> dict[str, Any]:
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": own.get("rope.freq_base", float, 10_000.0)}
    if (rotated := own.get("rope.dimension_count", int, head_width)) != head_width:
        # A little over, since the number of values is rounded down from it.
        rope["partial_rotary_factor"] = (rotated + 1e-6) / head_width
    context = own.get("context_length", int)
    original = {
        "original_max_position_embeddings": own.get("rope.scaling.original_context_length", int, context)
    }
    kind = own.one_of("rope.scaling.type", "linear", "none", "yarn", "longrope")
    factor = own.values.get("rope.scaling.factor") or own.values.get("rope.scale_linear") or 1
    if factors:
        fixed, short, long = map(factors.get, ROPE_TENSORS)
        magnitude = own.get("rope.scaling.attn_factor", float, 1.0)
        lists = {"short_factor": fixed or short, "long_factor": fixed or long, "attention_factor": magnitude}
        return rope | {
            "rope_type": "longrope",
            **lists,
            **({"original_max_position_embeddings": context} if fixed else original),
        }
    own.one_of("rope.scaling.attn_factor", 1.0)
    if kind == "yarn":
        rope["truncate"] = own.get("rope.scaling.yarn_truncate", bool, True)
        betas = {key: own.values.get(f"rope.scaling.yarn_{key}") for key in ("beta_fast", "beta_slow")}
        return rope | {
            "rope_type": "yarn",
            "factor": factor,
            **original,
            **{k: x for k, x in betas.items() if x},
        }
    return rope | {"rope_type": "linear", "factor": factor} if kind == "linear" and factor != 1 else rope


def _particular(name: str, own: Config, config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that only some families have, and those that llama.cpp takes for granted."""
    window, rope = own.values.get("attention.sliding_window") or None, config["rope_parameters"]
    if name == "smollm3" and "attention.rope_pattern" in own:
        return {
            "no_rope_layers": [
                int(bool(x)) for x in own.entries("attention.rope_pattern", config["num_hidden_layers"])
            ]
        }
    own.refuse("attention.rope_pattern")
    if name.startswith("granite"):
        # In this family, false turns RoPE off.
        own.one_of("rope.scaling.finetuned", True)
    if name != "gemma3":
        own.refuse("attention.sliding_window_pattern")
    if name.startswith("gemma"):
        is_largest = own.get("block_count", int) == _GEMMA_27B_LAYERS[name]
        width = config["hidden_size"] // config["num_attention_heads"] if is_largest else config["head_dim"]
        if name == "gemma2":
            return {"query_pre_attn_scalar": width, "sliding_window": window or 4096}
        local = {"rope_type": "default", "rope_theta": own.get("rope.freq_base_swa", float, 10_000.0)}
        period = own.get("attention.sliding_window_pattern", int, 6) if window else 1
        ropes = {"rope_parameters": {"full_attention": rope, "sliding_attention": local}}
        return {
            "query_pre_attn_scalar": width,
            "sliding_window": window or 1,
            "sliding_window_pattern": period,
            **ropes,
        }
    if name == "phi3":
        original = rope.get("original_max_position_embeddings", config["max_position_embeddings"])
        return {"sliding_window": window, "original_max_position_embeddings": original}
    own.refuse("attention.sliding_window")
    if name == "qwen3moe":
        return {"norm_topk_prob": True}
    if name.startswith("granite") and "attention_multiplier" not in config:
        return {"attention_multiplier": config["head_dim"] ** -0.5}
    if not FAMILIES[name].layer_norm:
        return {}
    epsilon = own.get("attention.layer_norm_epsilon", float)
    if name == "gptneox":
        parallel = own.get("use_parallel_residual", bool, True)
        whole = {"rope_parameters": {"partial_rotary_factor": 1.0, **rope}}
        return {"layer_norm_eps": epsilon, "use_parallel_residual": parallel, **whole}
    sizes = {"n_inner": config.get("intermediate_size"), "seq_length": config["max_position_embeddings"]}
    return {"layer_norm_epsilon": epsilon, "rope_parameters": None, **sizes}
