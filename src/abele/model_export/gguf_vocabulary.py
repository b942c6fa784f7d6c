"""A tokenizer as the metadata of a GGUF file."""

import json
from typing import Any

import tokenizers
from gguf import TokenType

from abele.checkpoints.checkpoint import GENERATION_CONFIG, Checkpoint
from abele.checkpoints.gguf.splitting import PATTERNS, WHOLE_WORDS, splitter
from abele.checkpoints.gguf.vocabulary import NAMED, PREFIX, SAMPLING
from abele.errors import AbeleError
from abele.text.settings import Files, Settings

# Each set of rules cuts this in its own way.
_PROBE = "It'S 12345 o'clock, isn't it?\n\n  camelCase a/b (x+y)^2 $5...\r\n\t中文。 e\u0301 7 !/\n end  "
# llama.cpp needs at least one merge. This one never applies.
_NO_MERGES = ["[none] [none]"]


def vocabulary_metadata(model: Checkpoint) -> dict[str, Any]:
    text = model.tokenizer.to_json()
    tokenizer, description = tokenizers.Tokenizer.from_str(text), json.loads(text)
    if (kind := description["model"]["type"]) != "BPE":
        raise AbeleError(f"The tokenizer of {model.name} is of the type {kind}, and only BPE can go in GGUF.")
    count, added = model.architecture.vocabulary, tokenizer.get_added_tokens_decoder()
    tokens = [tokenizer.id_to_token(n) or f"[PAD{n}]" for n in range(count)]
    merges = [
        merge.split(" ") if isinstance(merge, str) else merge for merge in description["model"]["merges"]
    ]
    is_sentencepiece = bool(description["model"].get("byte_fallback"))

    def type_of(n: int) -> int:
        if n in added:
            return TokenType.CONTROL if added[n].special else TokenType.USER_DEFINED
        if is_sentencepiece and len(tokens[n]) == 6 and tokens[n].startswith("<0x"):
            return TokenType.BYTE
        return TokenType.NORMAL if tokenizer.id_to_token(n) else TokenType.UNUSED

    own: dict[str, Any] = {"tokens": tokens, "token_type": [int(type_of(n)) for n in range(count)]}
    if is_sentencepiece:
        ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(merges)))}
        # llama.cpp matches and prints these as they are.
        own["tokens"] = [
            t.replace("▁", " ") if type_of(n) == TokenType.USER_DEFINED else t for n, t in enumerate(tokens)
        ]
        own["scores"] = [-float(ranks.get(token, len(merges))) for token in tokens]
        own |= {
            "model": "llama",
            "add_space_prefix": tokenizer.encode("a", add_special_tokens=False).tokens[0][0] == "▁",
        }
    else:
        rules = _rules(tokenizer, bool(description["model"].get("ignore_merges")), model.name)
        own |= {"model": "gpt2", "pre": rules, "merges": [" ".join(merge) for merge in merges] or _NO_MERGES}
    generation = model.parsed(GENERATION_CONFIG) or {}
    usual, with_tools = model.tokenizer.chat_template(), model.tokenizer.chat_template(with_tools=True)
    templates = {"": usual, ".tool_use": None if with_tools is usual else with_tools}
    return {
        **{
            f"{PREFIX}{key}": value
            for key, value in (own | _named_tokens(model, tokenizer, generation)).items()
        },
        **{
            f"tokenizer.chat_template{name}": template.text
            for name, template in templates.items()
            if template
        },
        **{
            f"general.sampling.{ours}": (int if ours == "top_k" else float)(generation[theirs])
            for ours, theirs in SAMPLING.items()
            if generation.get(theirs) is not None
        },
    }


def _rules(tokenizer: tokenizers.Tokenizer, takes_whole_words: bool, source: str) -> str:
    words = tokenizer.pre_tokenizer.pre_tokenize_str(_PROBE) if tokenizer.pre_tokenizer else None
    alike = [name for name in PATTERNS if splitter(name).pre_tokenize_str(_PROBE) == words]
    if not alike:
        raise AbeleError(
            f"The tokenizer of {source} cuts text into words in a way that llama.cpp has no name for."
        )
    return min(alike, key=lambda name: (name in WHOLE_WORDS) != takes_whole_words)


def _named_tokens(
    model: Checkpoint, backend: tokenizers.Tokenizer, generation: dict[str, Any]
) -> dict[str, Any]:
    tokenizer, config = model.tokenizer, model.architecture.config.values
    stated = generation.get("eos_token_id", config.get("eos_token_id"))
    listed = stated if isinstance(stated, list) else [stated]
    ends = [token for token in dict.fromkeys([tokenizer.eos_token_id, *listed]) if token is not None]
    named = dict(zip(("eos", "eot", "eom"), ends, strict=False))
    texts = Settings(Files(tokenizer.files, model.name)).named_tokens({})
    for ours, theirs in NAMED.items():
        token = backend.token_to_id(texts[theirs].content) if theirs in texts else config.get(f"{theirs}_id")
        named = {ours: token, **named} if isinstance(token, int) and token >= 0 else named
    framed, bare = (tokenizer.encode("a", special_tokens=special) for special in (True, False))
    adds = {"add_bos_token": framed[0] != bare[0], "add_eos_token": framed[-1] != bare[-1]}
    return {f"{name}_token_id": n for name, n in named.items() if n < model.architecture.vocabulary} | adds
