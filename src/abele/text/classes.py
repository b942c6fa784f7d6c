"""The tokenizer classes of transformers 5.

Most of them take only the vocabulary and the merges from `tokenizer.json`, and bring their own rules for
splitting a text and joining it again. So the same file gives other tokens under another class.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers

from abele.errors import AbeleError
from abele.text.settings import Files, Settings

_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)


@dataclass(frozen=True)
class TokenizerClass:
    """What a class changes.

    Attributes:
        set_rules: Gives a bare BPE tokenizer the class's rules. Without it, the stored ones stand.
        tokens: The named tokens that it has where the settings name none.
        knows_unknown: Whether a character outside the vocabulary becomes `unk_token`, or is left out.
        adds_bos: Whether an input starts with `bos_token`, or None where `tokenizer.json` decides.
        resets_special: Whether the special tokens lose flags such as `lstrip`.
    """

    set_rules: Callable[[Tokenizer, Settings], None] | None = None
    tokens: Mapping[str, str] = field(default_factory=dict)
    knows_unknown: bool = False
    adds_bos: bool | None = None
    resets_special: bool = False


def _sentencepiece(tokenizer: Tokenizer, strips_space: bool) -> None:
    tokenizer.model.fuse_unk = tokenizer.model.byte_fallback = True
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * strips_space)


def _llama(tokenizer: Tokenizer, settings: Settings) -> None:
    adds_space = settings.get("add_prefix_space", bool, True)
    where = "always" if settings.get("legacy", bool) else "first"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("▁", where if adds_space else "never", split=False)
    _sentencepiece(tokenizer, strips_space=adds_space)


def _code_llama(tokenizer: Tokenizer, settings: Settings) -> None:
    where = "first" if settings.get("add_prefix_space", bool, True) else "never"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("▁", where, split=False)
    _sentencepiece(tokenizer, strips_space=True)


def _gemma(tokenizer: Tokenizer, settings: Settings) -> None:
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    _sentencepiece(tokenizer, strips_space=False)


def _gpt2(tokenizer: Tokenizer, settings: Settings) -> None:
    tokenizer.model.fuse_unk = tokenizer.model.byte_fallback = False
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(settings.get("add_prefix_space", bool, False))
    tokenizer.decoder = decoders.ByteLevel()


def _gpt_neox(tokenizer: Tokenizer, settings: Settings) -> None:
    _gpt2(tokenizer, settings)
    tokenizer.normalizer = normalizers.NFC()


def _qwen2(tokenizer: Tokenizer, settings: Settings) -> None:
    _gpt_neox(tokenizer, settings)
    words = pre_tokenizers.Split(Regex(_QWEN2_WORDS), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(settings.get("add_prefix_space", bool, False), use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])


def _named(**tokens: str) -> dict[str, str]:
    return {f"{name}_token": text for name, text in tokens.items()}


_END = "<|endoftext|>"
_LLAMA_TOKENS = _named(bos="<s>", eos="</s>", unk="<unk>")
_INFILLING_TOKENS = _named(prefix="▁<PRE>", middle="▁<MID>", suffix="▁<SUF>", eot="▁<EOT>", fill="<FILL_ME>")
_GPT2_TOKENS = _named(bos=_END, eos=_END, unk=_END)
_AS_STORED = "TokenizersBackend"

_CLASSES = {
    _AS_STORED: TokenizerClass(),
    "PreTrainedTokenizer": TokenizerClass(),
    "PythonBackend": TokenizerClass(),
    "BloomTokenizer": TokenizerClass(),
    "LlamaTokenizer": TokenizerClass(_llama, _LLAMA_TOKENS),
    "CodeLlamaTokenizer": TokenizerClass(
        _code_llama, _LLAMA_TOKENS | _INFILLING_TOKENS, knows_unknown=True, adds_bos=True
    ),
    "GemmaTokenizer": TokenizerClass(
        _gemma, _named(bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>", mask="<mask>"), knows_unknown=True
    ),
    "GPT2Tokenizer": TokenizerClass(_gpt2, _GPT2_TOKENS),
    "CodeGenTokenizer": TokenizerClass(_gpt2, _GPT2_TOKENS),
    "GPTNeoXTokenizer": TokenizerClass(_gpt_neox, _GPT2_TOKENS | _named(pad="<|padding|>"), adds_bos=False),
    "Qwen2Tokenizer": TokenizerClass(_qwen2, _named(eos=_END, unk=_END, pad=_END), resets_special=True),
}

# By type of model: the class whatever the files declare, and the class where they declare none.
_IMPOSED = {"qwen2": "Qwen2Tokenizer"} | dict.fromkeys(
    (
        *("mistral", "ministral", "mixtral", "phi3", "phimoe", "olmo2", "olmo3", "stablelm"),
        *("granite", "granitemoe", "granitemoeshared"),
    ),
    _AS_STORED,
)
_USUAL = {
    **dict.fromkeys(("gemma", "gemma2", "gemma3", "gemma3_text"), "GemmaTokenizer"),
    **dict.fromkeys(("gpt2", "gptj", "phi", "starcoder2"), "GPT2Tokenizer"),
    **dict.fromkeys(("gpt_neox", "olmo", "olmoe"), "GPTNeoXTokenizer"),
    **dict.fromkeys(("qwen2_moe", "qwen3", "qwen3_moe"), "Qwen2Tokenizer"),
}


def class_of(files: Files, settings: Settings, config: Mapping[str, Any]) -> TokenizerClass:
    """The class that `AutoTokenizer` takes for these files, beside the model's `config`."""
    model_type = str(config.get("model_type"))
    declared = str(settings.get("tokenizer_class", str) or config.get("tokenizer_class") or "")
    if model_type in _IMPOSED and "tokenizer.json" in files:
        return _CLASSES[_IMPOSED[model_type]]
    code = settings.get("auto_map", dict | list, {})
    if isinstance(code, list) or code.get("AutoTokenizer"):
        raise settings.refusal("auto_map", "and Abele does not run a model's own code")
    name = declared.removesuffix("Fast") or _USUAL.get(model_type) or _IMPOSED.get(model_type, _AS_STORED)
    if name == "LlamaTokenizer" and b'"ByteLevel"' in files.contents.get("tokenizer.json", b""):
        name = _AS_STORED
    if name not in _CLASSES:
        raise AbeleError(
            f"The tokenizer in {files.source} has the tokenizer_class {declared}, whose rules Abele does not "
            f"know. If tokenizer.json holds them all, set it to {_AS_STORED}."
        )
    return _CLASSES[name]
