"""How each of llama.cpp's architectures differs from the family of transformers that it is."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    """One value of general.architecture.

    Attributes:
        neighbours: The rows of queries and keys are reordered, so that RoPE turns neighbouring values.
        sections: A fused matrix has all the queries, keys and values in turn, rather than head by head.
        norm_offset: What has been added to the weights of the norms.
        layer_norm: Its norms are LayerNorms.
    """

    model_type: str
    class_name: str
    neighbours: bool = False
    sections: bool = False
    norm_offset: float = 0
    layer_norm: bool = False


FAMILIES = {
    "llama": Family("llama", "LlamaForCausalLM", neighbours=True),
    "granite": Family("granite", "GraniteForCausalLM", neighbours=True),
    "granitemoe": Family("granitemoe", "GraniteMoeForCausalLM", neighbours=True),
    "smollm3": Family("smollm3", "SmolLM3ForCausalLM", neighbours=True),
    "qwen2": Family("qwen2", "Qwen2ForCausalLM"),
    "qwen3": Family("qwen3", "Qwen3ForCausalLM"),
    "qwen3moe": Family("qwen3_moe", "Qwen3MoeForCausalLM"),
    "gemma2": Family("gemma2", "Gemma2ForCausalLM", norm_offset=1),
    "gemma3": Family("gemma3_text", "Gemma3ForCausalLM", norm_offset=1),
    "phi3": Family("phi3", "Phi3ForCausalLM"),
    "olmo2": Family("olmo2", "Olmo2ForCausalLM"),
    "gpt2": Family("gpt2", "GPT2LMHeadModel", layer_norm=True),
    "gptneox": Family("gpt_neox", "GPTNeoXForCausalLM", sections=True, layer_norm=True),
    "bloom": Family("bloom", "BloomForCausalLM", sections=True, layer_norm=True),
}
# To llama.cpp, this is Llama with experts.
MIXTRAL = Family("mixtral", "MixtralForCausalLM", neighbours=True)
# By model_type. llama.cpp has no GPT-J.
NAMES = {family.model_type: name for name, family in FAMILIES.items()} | {
    **dict.fromkeys(("mistral", "ministral", "mixtral"), "llama"),
    "gemma3": "gemma3",
}
