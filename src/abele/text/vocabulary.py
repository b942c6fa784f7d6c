"""Building from a tokenizer's files the one that transformers 5 would build."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, models, pre_tokenizers, processors

from abele.errors import AbeleError
from abele.text.classes import TokenizerClass, class_of
from abele.text.settings import Files, Settings

_MISTRAL_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CLEAN_UP = "clean_up_tokenization_spaces"


@dataclass(frozen=True)
class Vocabulary:
    """The `backend` that tokenises, the text of the `named` tokens, and whether decoding `tidies` spaces."""

    backend: Tokenizer
    named: Mapping[str, str]
    tidies: bool


def read_vocabulary(files: Files, settings: Settings, config: Mapping[str, Any]) -> Vocabulary:
    for key in ("fast_tokenizer_files", "init_inputs"):
        if settings.values.get(key):
            raise settings.refusal(key, "which Abele does not support")
    kind = class_of(files, settings, config)
    stored = _stored(files, kind)
    named = settings.named_tokens(kind.tokens)
    if stored.padding and "pad_token" not in settings.values:
        named.setdefault("pad_token", AddedToken(stored.padding["pad_token"], special=True))
    texts = {name: token.content for name, token in named.items()}

    backend = _with_rules(stored, kind, files, settings, texts)
    backend.no_truncation()
    backend.no_padding()
    _add_tokens(backend, stored, kind, settings, named)
    backend.encode_special_tokens = settings.get("split_special_tokens", bool, False)
    if "tokenizer.json" not in files:
        ends = (settings.get(key, bool, False) for key in ("add_bos_token", "add_eos_token"))
        _set_ends(backend, texts, *ends)
    elif kind.adds_bos is not None:
        _set_ends(backend, texts, kind.adds_bos, False)
    if settings.get("fix_mistral_regex", bool) and _has_mistral_fault(backend, config):
        _mend_mistral(backend)

    is_bpe = isinstance(backend.model, models.BPE)
    insists = settings.get(f"{_CLEAN_UP}_for_bpe_even_though_it_will_corrupt_output", bool, False)
    return Vocabulary(backend, texts, bool(settings.values.get(_CLEAN_UP)) and (insists or not is_bpe))


def _stored(files: Files, kind: TokenizerClass) -> Tokenizer:
    in_parts = "tokenizer.json" not in files
    if in_parts and not (kind.set_rules and "vocab.json" in files and "merges.txt" in files):
        raise AbeleError(
            f"Cannot read {files.path('tokenizer.json')}: there is no such file. If the model has only "
            "tokenizer.model, loading and saving its tokenizer with transformers makes one."
        )
    name = "merges.txt" if in_parts else "tokenizer.json"
    text, pieces = files.text(name), files.json("vocab.json") if in_parts else None
    try:
        if not in_parts:
            return Tokenizer.from_str(text)
        lines = [line for line in text.split("\n") if line and not line.startswith("#version")]
        return Tokenizer(models.BPE(pieces, [line.partition(" ")[::2] for line in lines]))
    except Exception as error:
        # The library raises nothing narrower.
        raise AbeleError(f"Cannot read the tokenizer {files.path(name)}: {error}") from error


def _with_rules(
    stored: Tokenizer, kind: TokenizerClass, files: Files, settings: Settings, named: Mapping[str, str]
) -> Tokenizer:
    if kind.set_rules is None:
        return stored
    model = stored.model
    if not isinstance(model, models.BPE):
        raise AbeleError(
            f"The tokenizer_class of {files.source} is for BPE, and tokenizer.json holds "
            f"{type(model).__name__}. Set it to TokenizersBackend."
        )
    model.dropout = model.continuing_subword_prefix = model.end_of_word_suffix = None
    model.unk_token = named.get("unk_token") if kind.knows_unknown else None
    model.ignore_merges = False
    backend = Tokenizer(model)
    backend.post_processor = stored.post_processor
    kind.set_rules(backend, settings)
    return backend


def _add_tokens(
    backend: Tokenizer,
    stored: Tokenizer,
    kind: TokenizerClass,
    settings: Settings,
    named: Mapping[str, AddedToken],
) -> None:
    special = [*named.values(), *settings.extra_tokens()]
    new = settings.added_tokens(stored.get_added_tokens_decoder(), {token.content for token in special})
    known = {token.content for token in (*backend.get_added_tokens_decoder().values(), *new)}
    new += [token for token in special if token.content not in known]
    named_texts = {token.content for token in named.values()}
    for token in new:
        token.special = token.special or token.content in named_texts
    backend.add_tokens(new)
    if kind.resets_special:
        backend.add_tokens([AddedToken(token.content, special=True) for token in special])


def _set_ends(backend: Tokenizer, named: Mapping[str, str], adds_bos: bool, adds_eos: bool) -> None:
    before, after = (
        [named[name]] if adds and name in named else []
        for name, adds in (("bos_token", adds_bos), ("eos_token", adds_eos))
    )
    ends = [(text, backend.token_to_id(text)) for text in before + after]
    backend.post_processor = processors.TemplateProcessing([*before, "$A", *after], special_tokens=ends)


def _has_mistral_fault(backend: Tokenizer, config: Mapping[str, Any]) -> bool:
    """Whether this is one of Mistral's large vocabularies, which were converted with the wrong rule."""
    return (
        config.get("model_type") in ("mistral", "ministral")
        and re.match(r"[0-4]\.", str(config.get("transformers_version") or "4.")) is not None
        and backend.get_vocab_size() > 100_000
        and backend.pre_tokenizer is not None
    )


def _mend_mistral(backend: Tokenizer) -> None:
    words, rules = pre_tokenizers.Split(Regex(_MISTRAL_WORDS), "isolated"), backend.pre_tokenizer
    if isinstance(rules, pre_tokenizers.Sequence):
        rules[0] = words
        return
    if isinstance(rules, pre_tokenizers.Metaspace):
        rules = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, rules])
