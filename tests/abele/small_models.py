"""Small random models, made and saved by transformers."""

import json

import numpy as np
import tokenizers
import torch
import transformers

CHAT_TEMPLATE = """{{ bos_token }}{% for message in messages %}
    {% if message.role == 'robot' %}{{ raise_exception('No robots.') }}{% endif %}
[{{ message.role }}] {{ message.content | trim }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}[assistant]{% endif %}"""

SIZE = {
    "vocab_size": 258,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 200,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": None,
}
# Low enough to change the results of a small model.
GEMMA_CAPS = {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 24}
TOKENS = np.random.default_rng(0).integers(0, 256, 40).tolist()


def make_tokenizer():
    """A token for each byte, and two special ones."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def make_model(folder, kind="llama", dtype=torch.float32, max_shard_size="1GB", seed=0, **settings):
    """Save a model in `folder`, and return it in float32."""
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **SIZE | settings), attn_implementation="eager"
    )
    for name, parameter in model.named_parameters():
        # Biases start at zero and norms at one, which would hide a mix-up.
        parameter.data = torch.normal(float("norm" in name or "ln_" in name), 0.15, parameter.shape).to(dtype)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    make_tokenizer().save_pretrained(folder)
    for parameter in model.parameters():
        parameter.data = parameter.data.float()
    return model.eval()


def logits_of(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
