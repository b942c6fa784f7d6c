"""Between text and a model's tokens."""

import functools
import json
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from types import MappingProxyType
from typing import Any, NoReturn, Self

import jinja2
import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment

from abele._files import parse_json, parse_text, read_bytes, read_optional_json
from abele.errors import AbeleError
from abele.text.detokenizer import Detokenizer, Spelling
from abele.text.messages import Message, Tool, checked_messages, checked_tools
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


class Tokenizer:
    """A model's tokenizer and chat template, from the `files` of `TOKENIZER_FILES` that it has.

    Errors name `source` as their folder. `config` is the model's `config.json`, whose type of model has a
    say in how the files are read. They are parsed when first needed, and any thread may use the result.
    """

    def __init__(
        self, files: Mapping[str, bytes], source: str, config: Mapping[str, Any] | None = None
    ) -> None:
        self.files: Mapping[str, bytes] = MappingProxyType(dict(files))
        self._folder, self._config = Path(source), config or {}

    @classmethod
    def from_folder(cls, folder: Path) -> Self:
        """That of the model in `folder`, which is not read again."""
        return cls(_files_in(folder), str(folder), read_optional_json(folder / "config.json"))

    def overridden_by(self, folder: Path) -> Self:
        """This one, with the tokenizer or the chat template that an adapter's `folder` has, if any."""
        theirs = _files_in(folder)
        return type(self)({**self.files, **theirs}, str(folder), self._config) if theirs else self

    @property
    def has_chat_template(self) -> bool:
        return self._template is not None

    @property
    def eos_token_id(self) -> int | None:
        """The token that the tokenizer's own settings give as the end of a text."""
        text = self._special_tokens.get("eos_token")
        return None if text is None else self._tokenizer.token_to_id(text)

    def to_json(self) -> str:
        """The `tokenizer.json` that gives these tokens without any other file."""
        return self._tokenizer.to_str()

    def _json(self, name: str) -> dict[str, Any]:
        return parse_json(self.files.get(name, b"{}"), str(self._folder / name))

    def encode(self, text: str, special_tokens: bool = False) -> list[int]:
        """The tokens of `text`; with `special_tokens`, also those that start or end any input."""
        try:
            size = len(text.encode())
        except UnicodeEncodeError as error:
            raise AbeleError(f"The text is not valid UTF-8, at character {error.start}.") from error
        require_memory(_MEMORY_PER_BYTE * size, f"Tokenising {len(text):,} characters")
        return self._tokenizer.encode(text, add_special_tokens=special_tokens).ids

    def encode_chat(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Tool] | None = None,
        ask: bool = True,
        context: float = math.inf,
    ) -> list[int]:
        """The tokens of `messages`, which `ask` for a reply or not. With no template, of their text.

        A text that is plainly over `context` tokens is refused without the work of tokenising it.
        """
        messages, tools = checked_messages(messages), checked_tools(tools)
        if self._template is None:
            text = "".join(message["content"] for message in messages)
        else:
            text = self._render(
                self._template,
                messages=messages,
                tools=tools,
                add_generation_prompt=ask,
                **self._special_tokens,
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

    def decode(self, tokens: Iterable[int], prompt: Iterable[int] = ()) -> str:
        """The text that `tokens` add to that of `prompt`, without the special ones."""
        stream = self.stream(prompt)
        return "".join(map(stream.push, tokens)) + stream.finish()

    def stream(self, prompt: Iterable[int] = (), shown: Collection[int] = ()) -> Detokenizer:
        """Gives that text as its tokens come. Of the special tokens, it has only those that are `shown`."""
        return Detokenizer(self._spelling, prompt, shown)

    def token_bytes(self, token: int) -> bytes:
        """What `token` stands for inside a text, which may be a part of a character."""
        return self._spelling.bytes_of(token)

    @functools.cached_property
    def _spelling(self) -> Spelling:
        return Spelling(self._tokenizer)

    @functools.cached_property
    def stop_tokens(self) -> frozenset[int]:
        """The tokens that end a reply, by the model's own settings."""
        stops: list[int | None] = []
        for path in (self._folder / "config.json", self._folder / "generation_config.json"):
            value = (self._config if path.name == "config.json" else self._json(path.name)).get(
                "eos_token_id"
            )
            stops += value if isinstance(value, list) else [value]
            if not all(isinstance(token, int | None) for token in stops):
                raise AbeleError(f"eos_token_id in {path} must be an int or a list of them, not {value!r}.")
        if "eos_token" in self._special_tokens:
            stops.append(self._tokenizer.token_to_id(self._special_tokens["eos_token"]))
        return frozenset(token for token in stops if token is not None)

    @functools.cached_property
    def _tokenizer(self) -> tokenizers.Tokenizer:
        path = self._folder / "tokenizer.json"
        if path.name not in self.files:
            raise AbeleError(f"Cannot read {path}: there is no such file.")
        source = parse_text(self.files[path.name], str(path))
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
        return self._json(older) | self._json(newer)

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
        template = (
            parse_text(self.files[path.name], str(path))
            if path.name in self.files
            else self._settings.get("chat_template")
        )
        if isinstance(template, list) and all(isinstance(entry, dict) for entry in template):
            template = next((e.get("template", "") for e in template if e.get("name") == "default"), None)
        if template is not None and not (isinstance(template, str) and template.strip()):
            raise AbeleError(f"The chat template in {self._folder} is empty, or is not text.")
        return template


def _files_in(folder: Path) -> dict[str, bytes]:
    return {name: read_bytes(folder / name) for name in TOKENIZER_FILES if (folder / name).exists()}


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
