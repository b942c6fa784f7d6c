"""Between text and a model's tokens."""

import functools
import json
import math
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
from popxl.extend import require_memory

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
)
# The library keeps a record of about this size for each byte of the text that it is given.
_MEMORY_PER_BYTE = 180
_LONGEST_TOKEN = 256

Message = Mapping[str, str]


class Tokenizer:
    """The tokenizer and the chat template in a model's folder, which are read when first needed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def encode(self, text: str, special_tokens: bool = False) -> list[int]:
        """The tokens of `text`; with `special_tokens`, also those that start or end any input."""
        try:
            size = len(text.encode())
        except UnicodeEncodeError as error:
            raise AbeleError(f"The text is not valid UTF-8, at character {error.start}.") from error
        require_memory(_MEMORY_PER_BYTE * size, f"Tokenising {len(text):,} characters")
        return self._tokenizer.encode(text, add_special_tokens=special_tokens).ids

    def encode_chat(
        self, messages: Sequence[Message], ask: bool = True, context: float = math.inf
    ) -> list[int]:
        """The tokens of `messages`, which `ask` for a reply or not. With no template, of their text.

        A text that is plainly over `context` tokens is refused without the work of tokenising it.
        """
        if self._template is None:
            text = "".join(message["content"] for message in messages)
        else:
            text = self._render(
                self._template, messages=messages, add_generation_prompt=ask, **self._special_tokens
            )
        if len(text) > _LONGEST_TOKEN * context:
            raise AbeleError(
                f"The prompt is too long: it has {len(text)} characters, and the model's context is "
                f"{context} tokens."
            )
        return self.encode(text, special_tokens=self._template is None)

    def _render(self, template: str, /, **values: object) -> str:
        try:
            return _compiled(template).render(values)
        except Exception as error:
            # A template is a program, and can fail in any way.
            raise AbeleError(f"The chat template in {self._folder} failed: {error}") from error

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
        stops: list[int | None] = []
        for path in (self._folder / "config.json", self._folder / "generation_config.json"):
            value = read_optional_json(path).get("eos_token_id")
            stops += value if isinstance(value, list) else [value]
            if not all(isinstance(token, int | None) for token in stops):
                raise AbeleError(f"eos_token_id in {path} must be an int or a list of them, not {value!r}.")
        if "eos_token" in self._special_tokens:
            stops.append(self._tokenizer.token_to_id(self._special_tokens["eos_token"]))
        return frozenset(token for token in stops if token is not None)

    @functools.cached_property
    def _tokenizer(self) -> tokenizers.Tokenizer:
        path = self._folder / "tokenizer.json"
        source = read_text(path)
        try:
            tokenizer = tokenizers.Tokenizer.from_str(source)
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
        for key in ("bos_token", "eos_token"):
            if named.get(key) is not None and not isinstance(texts[key], str):
                raise AbeleError(
                    f"The tokenizer in {self._folder} sets {key} to {named[key]!r}, not to text."
                )
        return {key: text for key, text in texts.items() if isinstance(text, str)}

    @functools.cached_property
    def _template(self) -> str | None:
        path = self._folder / "chat_template.jinja"
        template = read_text(path) if path.exists() else self._settings.get("chat_template")
        if isinstance(template, list) and all(isinstance(entry, dict) for entry in template):
            template = next((e.get("template", "") for e in template if e.get("name") == "default"), None)
        if template is not None and not (isinstance(template, str) and template.strip()):
            raise AbeleError(f"The chat template in {self._folder} is empty, or is not text.")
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
