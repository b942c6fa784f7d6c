"""Between text and a model's tokens."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers.decoders import DecodeStream

from abele._files import read_optional_json, read_text
from abele.errors import AbeleError

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
)

Message = Mapping[str, str]


class Tokenizer:
    """The tokenizer and the chat template in a model's folder, which are read when first needed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def encode(self, text: str, special_tokens: bool = False) -> list[int]:
        """The tokens of `text`; with `special_tokens`, also those that start or end any input."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise AbeleError(f"The text is not valid UTF-8, at character {error.start}.") from error
        return self._tokenizer.encode(text, add_special_tokens=special_tokens).ids

    def encode_chat(self, messages: Sequence[Message], ask: bool = True) -> list[int]:
        """The tokens of `messages`, which `ask` for a reply or not. With no template, of their text."""
        source = self._template
        if source is None:
            return self.encode("".join(message["content"] for message in messages), special_tokens=True)
        try:
            text = _compiled(source).render(
                messages=messages, add_generation_prompt=ask, **self._special_tokens
            )
        except Exception as error:
            # A template is a program, and can fail in any way.
            raise AbeleError(f"The chat template in {self._folder} failed: {error}") from error
        return self.encode(text)

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of `tokens`, without the special ones."""
        return self._tokenizer.decode(tokens)

    def stream(self) -> Callable[[int], str]:
        """A function from each next token to the whole characters that it completes."""
        stream = DecodeStream(skip_special_tokens=True)
        return lambda token: stream.step(self._tokenizer, token) or ""

    @functools.cached_property
    def stop_tokens(self) -> frozenset[int]:
        """The tokens that end a reply, by the model's own settings."""
        stops: list[Any] = []
        for name in ("config.json", "generation_config.json"):
            value = read_optional_json(self._folder / name).get("eos_token_id")
            stops += value if isinstance(value, list) else [value]
        if "eos_token" in self._special_tokens:
            stops.append(self._tokenizer.token_to_id(self._special_tokens["eos_token"]))
        return frozenset(token for token in stops if isinstance(token, int))

    @functools.cached_property
    def _tokenizer(self) -> tokenizers.Tokenizer:
        path = self._folder / "tokenizer.json"
        try:
            tokenizer = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:
            # The library raises nothing narrower.
            raise AbeleError(f"Cannot read the tokenizer {path}: {error}") from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @functools.cached_property
    def _settings(self) -> dict[str, Any]:
        older, newer = ("special_tokens_map.json", "tokenizer_config.json")
        return read_optional_json(self._folder / older) | read_optional_json(self._folder / newer)

    @functools.cached_property
    def _special_tokens(self) -> dict[str, str]:
        named = {key: value for key, value in self._settings.items() if key.endswith("_token")}
        texts = {
            key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()
        }
        return {key: text for key, text in texts.items() if isinstance(text, str)}

    @functools.cached_property
    def _template(self) -> str | None:
        path = self._folder / "chat_template.jinja"
        template = read_text(path) if path.exists() else self._settings.get("chat_template")
        if isinstance(template, list):
            return next((entry["template"] for entry in template if entry.get("name") == "default"), None)
        return template


@functools.lru_cache(maxsize=4)
def _compiled(source: str) -> jinja2.Template:
    """A template, with the settings and functions that chat templates are written for."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals.update(raise_exception=raise_exception, strftime_now=datetime.now().strftime)
    return environment.from_string(source)
