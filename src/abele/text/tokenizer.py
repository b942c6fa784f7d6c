"""Between text and a model's tokens."""

import functools
import math
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

from abele._files import read_bytes, read_optional_json
from abele.errors import AbeleError
from abele.text.control_tokens import ControlTokens, unmarked
from abele.text.detokenizer import Detokenizer, Spelling
from abele.text.messages import Message, Tool, checked_messages, checked_tools
from abele.text.settings import SETTINGS, Files, Settings
from abele.text.template import TEMPLATE_FILES, ChatTemplate, read_templates
from abele.text.vocabulary import Vocabulary, read_vocabulary
from popxl.extend import require_memory

_IN_PARTS = ("vocab.json", "merges.txt")
TOKENIZER_FILES = (
    "tokenizer.json",
    *_IN_PARTS,
    SETTINGS,
    "special_tokens_map.json",
    "added_tokens.json",
    *TEMPLATE_FILES.values(),
    "additional_chat_templates/tool_use.jinja",
)
# The library keeps a record of about this size for each byte of the text that it is given.
_MEMORY_PER_BYTE = 180
# More characters than a token usually has, and more than any has.
_LONG_TOKEN, _LONGEST_TOKEN = 16, 256


class Tokenizer:
    """A model's tokenizer and chat template, which give the same tokens as transformers 5.

    `files` has the contents of those of `TOKENIZER_FILES` that exist, each under its last name, and errors
    give `source` as their folder. `config` is the model's `config.json`, whose type of model has a say in how
    they are read. They are parsed when first needed, and several threads may use the result at once.
    """

    def __init__(
        self, files: Mapping[str, bytes], source: str, config: Mapping[str, Any] | None = None
    ) -> None:
        self.files: Mapping[str, bytes] = MappingProxyType(dict(files))
        self._files, self._config = Files(self.files, source), config or {}

    @classmethod
    def from_folder(cls, folder: Path) -> Self:
        """That of the model in `folder`, which is not read again."""
        return cls(_files_in(folder), str(folder), read_optional_json(folder / "config.json"))

    def overridden_by(self, folder: Path) -> Self:
        """This one, with the vocabulary, the settings or the template in an adapter's `folder`, if any."""
        theirs = _files_in(folder)
        if not theirs:
            return self
        replaced: set[str] = set()
        if "vocab.json" in theirs:
            replaced.add("tokenizer.json")
        if SETTINGS in theirs:
            replaced |= {"special_tokens_map.json", "added_tokens.json"}
        files = {name: data for name, data in self.files.items() if name not in replaced}
        for name in TEMPLATE_FILES.values():
            files.pop(name, None)
        if not type(self)(theirs, str(folder)).has_chat_template:
            files |= {TEMPLATE_FILES[name]: kept.text.encode() for name, kept in self._templates.items()}
        return type(self)(files | theirs, str(folder), self._config)

    @property
    def has_chat_template(self) -> bool:
        return bool(self._templates)

    @property
    def eos_token_id(self) -> int | None:
        """The token that the tokenizer's own settings give as the end of a text."""
        text = self._vocabulary.named.get("eos_token")
        return None if text is None else self._vocabulary.backend.token_to_id(text)

    @property
    def special_tokens(self) -> frozenset[int]:
        """The tokens that decoding leaves out."""
        return self._spelling.special

    def to_json(self) -> str:
        """The `tokenizer.json` that gives these tokens without any other file."""
        return self._vocabulary.backend.to_str()

    def encode(self, text: str, special_tokens: bool = False, context: float = math.inf) -> list[int]:
        """The tokens of `text`; with `special_tokens`, also those that start or end any input.

        A text that is plainly over `context` tokens is refused without the work of tokenising it.
        """
        self._check(text, context)
        return self._vocabulary.backend.encode(text, add_special_tokens=special_tokens).ids

    def encode_chat(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Tool] | None = None,
        variables: Mapping[str, Any] | None = None,
        context: float = math.inf,
    ) -> list[int]:
        """The prompt that asks for a reply to `messages`, whose text never becomes a control token.

        The template also gets `variables`, such as `enable_thinking`. With no template, the prompt is the
        messages' text as it is.
        """
        return self.encode_rendered(self.render_chat(messages, tools, variables), context)

    def render_chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        variables: Mapping[str, Any] | None = None,
        ask: bool = True,
    ) -> str:
        """The first half of `encode_chat`: a text with the marks of `control_tokens`."""
        messages, tools = checked_messages(messages), checked_tools(tools)
        template = self.chat_template(with_tools=tools is not None)
        if tools and (template is None or "tools" not in template.names):
            raise AbeleError(f"The model in {self._files.source} has no chat template that takes tools.")
        if template is None:
            return "".join(message["content"] for message in messages)
        try:
            given = self._control.marked({"documents": None, **(variables or {}), "tools": tools})
            given["messages"] = [self._control.marked_message(message) for message in messages]
        except RecursionError as error:
            raise AbeleError("The chat's values are nested too deeply.") from error
        return template.render({**self._vocabulary.named, **given, "add_generation_prompt": ask})

    def encode_rendered(self, text: str, context: float = math.inf) -> list[int]:
        """The second half of `encode_chat`."""
        if not self.has_chat_template:
            return self.encode(text, special_tokens=True, context=context)
        self._check(unmarked(text), context)
        return self._control.encode(text)

    def reply_text(self, content: str) -> str:
        """What the assistant says, with the marks that `render_chat` would give it."""
        return self._control.marked_message({"role": "assistant", "content": content})["content"]

    def chat_template(self, with_tools: bool = False) -> ChatTemplate | None:
        return (with_tools and self._templates.get("tool_use")) or self._templates.get("default")

    def decode(self, tokens: Iterable[int], prompt: Iterable[int] = ()) -> str:
        """The text that `tokens` add to that of `prompt`, without the special ones."""
        stream = self.stream(prompt)
        return "".join(map(stream.push, tokens)) + stream.finish()

    def stream(self, prompt: Iterable[int] = (), shown: Collection[int] = ()) -> Detokenizer:
        """Gives that text as its tokens come. Of the special tokens, it has only those that are `shown`."""
        return Detokenizer(self._spelling, prompt, shown, self._vocabulary.tidies)

    def token_bytes(self, token: int) -> bytes:
        """What `token` stands for inside a text, which may be a part of a character."""
        return self._spelling.bytes_of(token)

    def _check(self, text: str, context: float) -> None:
        if not isinstance(text, str):
            raise AbeleError(f"The text must be a string, not of type {type(text).__name__}.")
        try:
            size = len(text.encode())
        except UnicodeEncodeError as error:
            raise AbeleError(f"The text is not valid UTF-8, at character {error.start}.") from error
        if len(text) > _LONGEST_TOKEN * context or (
            len(text) > _LONG_TOKEN * context
            and len(self.encode(text[: int(_LONG_TOKEN * context)])) > 2 * context
        ):
            raise AbeleError(
                f"The prompt is too long: it has {len(text)} characters, and the model's context is "
                f"{context} tokens."
            )
        require_memory(_MEMORY_PER_BYTE * size, f"Tokenising {len(text):,} characters")

    @functools.cached_property
    def _settings(self) -> Settings:
        return Settings(self._files)

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        return read_vocabulary(self._files, self._settings, self._config)

    @functools.cached_property
    def _spelling(self) -> Spelling:
        return Spelling(self._vocabulary.backend)

    @functools.cached_property
    def _templates(self) -> dict[str, ChatTemplate]:
        return read_templates(self._files, self._settings)

    @functools.cached_property
    def _control(self) -> ControlTokens:
        literals = "".join(template.literals for template in self._templates.values())
        return ControlTokens(
            self._vocabulary.backend, literals, self._settings.get("chat_control_tokens", list)
        )


def _files_in(folder: Path) -> dict[str, bytes]:
    names = [name for name in TOKENIZER_FILES if (folder / name).exists()]
    unused = _IN_PARTS if "tokenizer.json" in names else ()
    return {os.path.basename(name): read_bytes(folder / name) for name in names if name not in unused}
