"""Chat templates, with the settings, functions and tags that transformers gives them."""

import functools
import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from abele.errors import AbeleError
from abele.text.settings import Files, Settings

TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "tool_use.jinja"}


class ChatTemplate:
    """The Jinja program `text`, which errors say is in `source`. It is compiled when first needed."""

    def __init__(self, text: object, source: str) -> None:
        if not isinstance(text, str) or not text.strip():
            raise AbeleError(f"The chat template in {source} is empty, or is not text.")
        self.text, self._source = text, source

    def render(self, values: Mapping[str, Any]) -> str:
        try:
            return self._program.render(values)
        except Exception as error:
            # A template is a program, and can fail in any way.
            raise AbeleError(f"The chat template in {self._source} failed: {error}") from error

    @functools.cached_property
    def literals(self) -> str:
        """All the text that it spells out, with a NUL after each piece."""
        texts = [node.data for node in self._tree.find_all(nodes.TemplateData)]
        texts += [node.value for node in self._tree.find_all(nodes.Const) if isinstance(node.value, str)]
        return "".join(f"{text}\0" for text in texts)

    @functools.cached_property
    def names(self) -> frozenset[str]:
        """The variables and functions that it reads."""
        return frozenset(node.name for node in self._tree.find_all(nodes.Name) if node.ctx == "load")

    @functools.cached_property
    def _tree(self) -> nodes.Template:
        try:
            return _environment().parse(self.text)
        except (jinja2.TemplateSyntaxError, RecursionError) as error:
            raise AbeleError(f"The chat template in {self._source} failed: {error}") from error

    @functools.cached_property
    def _program(self) -> jinja2.Template:
        return _environment().from_string(self.text)


def read_templates(files: Files, settings: Settings) -> dict[str, ChatTemplate]:
    """A model's templates by name. Files take the place of all those in the settings."""
    texts: Any = {name: files.text(file) for name, file in TEMPLATE_FILES.items() if file in files}
    texts = texts or settings.values.get("chat_template")
    if texts is None:
        return {}
    if isinstance(texts, list) and all(isinstance(entry, dict) for entry in texts):
        texts = {str(entry.get("name")): entry.get("template") for entry in texts}
    if not isinstance(texts, dict):
        texts = {"default": texts}
    if texts and "default" not in texts:
        raise AbeleError(
            f"{files.source} has the chat templates {', '.join(texts)}, and none that is named default."
        )
    return {name: ChatTemplate(texts[name], files.source) for name in TEMPLATE_FILES if name in texts}


class _GenerationTag(Extension):
    """`{% generation %}`, with which a template marks the replies. It changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    # Jinja's own filter sorts the keys, and escapes for HTML.
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@functools.cache
def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_raise_exception, strftime_now=lambda format: datetime.now().strftime(format)
    )
    return environment
