"""A tokenizer's files, and its settings as transformers 5 gathers them from several of those."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenizers import AddedToken

from abele._files import parse_json, parse_text
from abele.errors import AbeleError

SETTINGS = "tokenizer_config.json"
# In the order in which those that a vocabulary lacks are added to it.
NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class Files:
    """The `contents` of files by name, and the `source` that errors give as their folder."""

    contents: Mapping[str, bytes]
    source: str

    def __contains__(self, name: str) -> bool:
        return name in self.contents

    def path(self, name: str) -> str:
        return os.path.join(self.source, name)

    def text(self, name: str) -> str:
        return parse_text(self.contents[name], self.path(name))

    def json(self, name: str) -> dict[str, Any]:
        """The object in a file, which is empty if there is no such file."""
        return parse_json(self.contents.get(name, b"{}"), self.path(name))


class Settings:
    """`tokenizer_config.json`, with what the older files add where it does not list the added tokens."""

    def __init__(self, files: Files) -> None:
        self._files, self.values = files, files.json(SETTINGS)
        self.lists_added_tokens = "added_tokens_decoder" in self.values
        if not self.values.get("extra_special_tokens") and "additional_special_tokens" in self.values:
            self.values["extra_special_tokens"] = self.values.pop("additional_special_tokens")
        if not self.lists_added_tokens:
            older = files.json("special_tokens_map.json")
            extras = [values.get("extra_special_tokens") for values in (self.values, older)]
            self.values |= older
            if isinstance(extras[0], list) and isinstance(extras[1], list):
                self.values["extra_special_tokens"] = extras[0] + extras[1]
        self.values.setdefault("extra_special_tokens", self.values.get("additional_special_tokens"))

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        """The value of `key`, which must be of `kind`. Null counts as absent."""
        value = self.values.get(key)
        if value is not None and not isinstance(value, kind):
            raise self.refusal(key, "which is of the wrong type")
        return default if value is None else value

    def refusal(self, key: str, reason: str) -> AbeleError:
        return AbeleError(
            f"The tokenizer in {self._files.source} sets {key} to {self.values[key]!r:.80}, {reason}."
        )

    def named_tokens(self, defaults: Mapping[str, str]) -> dict[str, AddedToken]:
        """The tokens that a chat template knows by name, such as `bos_token`."""
        values = {key: self.values.get(key, defaults.get(key)) for key in NAMED_TOKENS}
        for key, value in {**defaults, **self.values}.items():
            if key.endswith("_token") and isinstance(value, str | dict):
                values[key] = value
        for key in ("extra_special_tokens", "model_specific_special_tokens"):
            if isinstance(self.values.get(key), dict):
                values |= self.values[key]
        return {key: self._token(key, value, special=True) for key, value in values.items() if value}

    def extra_tokens(self) -> list[AddedToken]:
        """The special tokens that have no name."""
        values = self.get("extra_special_tokens", list | dict, [])
        listed = values if isinstance(values, list) else []
        return [self._token("extra_special_tokens", value, special=True) for value in listed]

    def added_tokens(self, stored: Mapping[int, AddedToken], special: set[str]) -> list[AddedToken]:
        """All that are matched before a text is split, in order, given those `stored` in `tokenizer.json`."""
        if self.lists_added_tokens:
            listed = self.get("added_tokens_decoder", dict, {})
            if not all(place.isdecimal() for place in listed):
                raise self.refusal("added_tokens_decoder", "whose keys are not all numbers")
            tokens = {int(n): self._token("added_tokens_decoder", value) for n, value in listed.items()}
        else:
            older = self._files.json("added_tokens.json")
            if not all(isinstance(place, int) for place in older.values()):
                raise AbeleError(f"{self._files.path('added_tokens.json')} must give each token a number.")
            tokens = {n: AddedToken(text, special=text in special) for text, n in older.items()} | dict(
                stored
            )
        return [tokens[place] for place in sorted(tokens)]

    def _token(self, key: str, value: object, special: bool = False) -> AddedToken:
        fields: dict[str, Any] = value if isinstance(value, dict) else {"content": value}
        if not isinstance(fields.get("content"), str):
            raise AbeleError(f"The tokenizer in {self._files.source} sets {key} to {value!r}, not to text.")
        flags = {flag: bool(fields[flag]) for flag in _TOKEN_FLAGS if flag in fields}
        return AddedToken(fields["content"], **flags | ({"special": True} if special else {}))
