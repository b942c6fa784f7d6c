"""Small tokenizers of the two usual kinds, written to a folder as models on the hub have them."""

import functools
import json

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors, trainers

CORPUS = [
    "Hi there, it's a b c. The 12 cafés\n\nare  here!",
    "user assistant system Q1 A1 </b> <|x|> [I]",
] * 3
SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "[INST]", "[/INST]", "[TOOL_CALLS]"]
PLAIN = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<｜User｜>", "zebra"]
NAMED = {"bos_token": "<s>", "eos_token": "</s>"}


@functools.cache
def stored(kind):
    """A `tokenizer.json` of "bytes" as GPT-2 has, or of "pieces" as Llama 2 has."""
    trained = tokenizers.Tokenizer(models.BPE())
    if kind == "bytes":
        trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        trained.decoder = decoders.ByteLevel()
        options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "special_tokens": SPECIAL[:3]}
    else:
        trained.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        trained.decoder = decoders.Sequence(steps)
        trained.pre_tokenizer = pre_tokenizers.Split("▁", "merged_with_next")
        options = {"special_tokens": SPECIAL[:3] + [f"<0x{byte:02X}>" for byte in range(256)]}
    trained.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=400, show_progress=False, **options))
    layout = json.loads(trained.to_str())
    layout["added_tokens"] = layout["added_tokens"][:3]
    if kind == "pieces":
        layout["pre_tokenizer"] = None
        layout["model"] |= {"byte_fallback": True, "fuse_unk": True, "unk_token": "<unk>"}
    result = tokenizers.Tokenizer.from_str(json.dumps(layout))
    result.add_special_tokens(SPECIAL[3:])
    result.add_tokens([AddedToken(text, normalized=False) for text in PLAIN])
    result.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return result.to_str()


def write(folder, kind="bytes", model_type="llama", **settings):
    (folder / "tokenizer.json").write_text(stored(kind))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return folder
