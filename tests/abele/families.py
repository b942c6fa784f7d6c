"""Settings for a small model of each family, which exercise what is particular to it."""

import torch
import transformers

from tests.abele.small_models import GEMMA_CAPS, make_tokenizer

ORIGINAL = {"original_max_position_embeddings": 16}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
LONG_ROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.5,
    "short_factor": [1.0, 1.1, 1.5, 2.0],
    "long_factor": [1.2, 3.0, 9.0, 20.0],
}
GEMMA_3 = {
    "head_dim": 24,
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_theta": 50.0},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
    },
    **GEMMA_CAPS,
}
GRANITE = {
    "embedding_multiplier": 12,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.2,
    "logits_scaling": 6,
}
FAMILIES = {
    "llama": {
        "attention_bias": True,
        "mlp_bias": True,
        "head_dim": 24,
        "max_shard_size": "100KB",
        "rope_parameters": {"rope_theta": 500.0, **LLAMA_3},
    },
    "mistral": {"num_key_value_heads": 1, "dtype": torch.float16, "sliding_window": 8},
    "qwen2": {
        "use_sliding_window": True,
        "sliding_window": 8,
        "max_window_layers": 1,
        "dtype": torch.bfloat16,
    },
    "qwen3": {
        "head_dim": 24,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "yarn", "factor": 4.0, **ORIGINAL},
    },
    "gemma2": {"head_dim": 24, "sliding_window": 8, **GEMMA_CAPS},
    "gemma3_text": GEMMA_3,
    "phi3": {"rope_parameters": LONG_ROPE, "sliding_window": 30, **ORIGINAL},
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 8},
    "granite": GRANITE,
    "olmo2": {},
    "gpt2": {"n_inner": 96, "scale_attn_by_inverse_layer_idx": True},
    "gptj": {"rotary_dim": 8},
    "gpt_neox": {},
    "bloom": {"hidden_size": 72, "num_attention_heads": 6},
    "mixtral": {"num_local_experts": 4, "sliding_window": 8},
    "qwen3_moe": {
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 24,
        "mlp_only_layers": [0],
    },
    "granitemoe": {"num_local_experts": 4, **GRANITE},
}
# The same, without what llama.cpp has no setting for.
GGUF_FAMILIES = {kind: settings for kind, settings in FAMILIES.items() if kind != "gptj"} | {
    "mistral": {"sliding_window": 100, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    "qwen2": {},
    "phi3": FAMILIES["phi3"] | {"sliding_window": 100},
    "smollm3": {"num_hidden_layers": 4},
    "gpt2": {},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
    },
}


def with_vision_tower(text_model, folder):
    """Save a Gemma 3 text model within one that also reads images, and return that."""
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=text_model.config, vision_config=vision)
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text_model.model.state_dict())
    whole.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return whole.eval()
