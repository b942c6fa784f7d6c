"""From a GGUF file's vocabulary to the files of a tokenizer that gives llama.cpp's tokens."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

from abele.checkpoints.gguf.splitting import PATTERNS, WHOLE_WORDS, splitter
from abele.config import Config
from abele.errors import AbeleError

PREFIX = "tokenizer.ggml."
NAMED = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# A file names at most three tokens that end a reply, so llama.cpp also knows these by their text.
_ENDINGS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|end|>"),
    *("<|endoftext|>", "<end_of_turn>", "<EOT>"),
)
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)


class Vocabulary:
    """The entries under `PREFIX`."""

    def __init__(self, metadata: Mapping[str, Any], source: str) -> None:
        self._metadata, self._file = metadata, Config(metadata, source)
        self._tokens = self._texts("tokens")
        self._is_sentencepiece = self._file.one_of(f"{PREFIX}model", "gpt2", "llama") == "llama"
        self._file.refuse(f"{PREFIX}remove_extra_whitespaces", f"{PREFIX}precompiled_charsmap")
        self._types = self._each("token_type", TokenType.NORMAL)
        self._ids = {text: index for index, text in enumerate(self._tokens)}
        if len(self._ids) < len(self._tokens):
            raise AbeleError(f"The vocabulary of {source} has a token twice.")

    def tokenizer_files(self) -> dict[str, bytes]:
        named = {key: self._tokens[n] for ours, key in NAMED.items() if (n := self._id_of(ours)) is not None}
        templates = {
            key.removeprefix("tokenizer.chat_template")[1:] or "default": self._file.get(key, str)
            for key in self._metadata
            if key.partition("tokenizer.chat_template")[::2] == ("", "")
            or key.startswith("tokenizer.chat_template.")
        }
        settings: dict[str, Any] = {"tokenizer_class": "TokenizersBackend", **named}
        if templates:
            settings["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
        try:
            tokenizer = self._tokenizer()
        except AbeleError:
            raise
        except Exception as error:
            # The library raises nothing narrower.
            raise AbeleError(f"The vocabulary of {self._file.source} is damaged: {error}") from error
        return {
            "tokenizer.json": tokenizer.to_str().encode(),
            "tokenizer_config.json": json.dumps(settings).encode(),
        }

    def token_ids(self) -> dict[str, int | None]:
        """Those that config.json states, where a family's defaults would be wrong."""
        return {f"{key}_id": self._id_of(ours) for ours, key in NAMED.items() if ours != "unknown"}

    def generation_config(self) -> dict[str, Any]:
        named = (self._id_of(name) for name in ("eos", "eot", "eom"))
        known = (self._ids.get(text) for text in _ENDINGS)
        ends = [token for token in dict.fromkeys([*named, *known]) if token is not None]
        found = {theirs: self._metadata.get(f"general.sampling.{ours}") for ours, theirs in SAMPLING.items()}
        sampling = {key: round(x, 6) for key, x in found.items() if isinstance(x, int | float) and x >= 0}
        return {"eos_token_id": ends, **sampling, **({"do_sample": True} if sampling else {})}

    def _tokenizer(self) -> Tokenizer:
        rules = self._file.one_of(f"{PREFIX}pre", "default", *PATTERNS) if not self._is_sentencepiece else ""
        tokenizer = self._sentencepiece() if self._is_sentencepiece else self._byte_level(rules)
        # Phi-3's control tokens take the space that follows them.
        strips = self._is_sentencepiece and self._metadata.get("general.architecture") == "phi3"
        added = [
            AddedToken(
                text,
                special=kind in _SPECIAL,
                normalized=False,
                rstrip=strips and text not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for text, kind in zip(self._tokens, self._types, strict=True)
            if kind in (*_SPECIAL, TokenType.USER_DEFINED)
        ]
        tokenizer.add_tokens(added)
        usual = {"bos": self._is_sentencepiece or rules in WHOLE_WORDS, "eos": False}
        adds = {end: self._file.get(f"{PREFIX}add_{end}_token", bool, usual[end]) for end in usual}
        ends = {end: n for end in usual if adds[end] and (n := self._id_of(end)) is not None}
        if ends:
            order = [name for name in ("bos", "$A", "eos") if name in ends or name == "$A"]
            specials = [{"id": end, "ids": [n], "tokens": [self._tokens[n]]} for end, n in ends.items()]
            tokenizer.post_processor = processors.TemplateProcessing(order, special_tokens=specials)
        return tokenizer

    def _byte_level(self, rules: str) -> Tokenizer:
        listed = self._texts("merges") if f"{PREFIX}merges" in self._file else []
        # A merge's first part may itself be a space.
        merges = [(text[: (cut := text.index(" ", 1))], text[cut + 1 :]) for text in listed]
        merges = [pair for pair in merges if {*pair, "".join(pair)} <= self._ids.keys()]
        tokenizer = Tokenizer(models.BPE(self._ids, merges, ignore_merges=rules in WHOLE_WORDS))
        tokenizer.pre_tokenizer, tokenizer.decoder = splitter(rules), decoders.ByteLevel()
        return tokenizer

    def _sentencepiece(self) -> Tokenizer:
        """It joins the pair whose result has the highest score, so the merges are all such pairs in order."""
        scores, ids = self._each("scores", 0), self._ids
        joinable = [n for n, kind in enumerate(self._types) if kind == TokenType.NORMAL]
        texts = (self._tokens[n] for n in sorted(joinable, key=lambda n: -scores[n]))
        merges = [
            (t[:cut], t[cut:]) for t in texts for cut in range(1, len(t)) if t[:cut] in ids and t[cut:] in ids
        ]
        unknown = self._id_of("unknown")
        model = models.BPE(
            ids,
            merges,
            byte_fallback=True,
            **({} if unknown is None else {"unk_token": self._tokens[unknown]}),
        )
        tokenizer, leads = Tokenizer(model), self._file.get(f"{PREFIX}add_space_prefix", bool, True)
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁")] * leads + [normalizers.Replace(" ", "▁")]
        )
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * leads)
        return tokenizer

    def _id_of(self, name: str) -> int | None:
        key = f"{PREFIX}{name}_token_id"
        if key not in self._file:
            return {"unknown": 0, "bos": 1, "eos": 2}.get(name) if self._is_sentencepiece else None
        if (token := self._file.whole_number(key)) >= len(self._tokens):
            raise AbeleError(
                f"{key} in {self._file.source} is {token}, outside its {len(self._tokens)} tokens."
            )
        return token

    def _texts(self, name: str) -> list[str]:
        texts = self._file.get(f"{PREFIX}{name}", list)
        if texts and not isinstance(texts[0], str):
            raise AbeleError(f"{PREFIX}{name} in {self._file.source} must be a list of texts.")
        return texts

    def _each(self, name: str, default: float) -> Sequence[float]:
        key, count = f"{PREFIX}{name}", len(self._tokens)
        return self._file.entries(key, count) if key in self._file else [default] * count
