"""Reading calls of tools from a reply, in the form that the model's chat template gives them."""

import json
import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from abele.errors import AbeleError
from abele.server.job import Json
from abele.text.tokenizer import Tokenizer

# What the calls start with, for templates that only tell the model so in words.
_KNOWN_OPENINGS = ("<tool_call>", "<|tool_call|>", "[TOOL_CALLS]")
_NAME = "abele_probe"
_TOOL = {
    "type": "function",
    "function": {"name": _NAME, "description": "", "parameters": {"type": "object", "properties": {}}},
}
_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": _NAME, "arguments": {"a": "b"}}}
_DECODER = json.JSONDecoder()


@dataclass(frozen=True)
class CallFormat:
    """Calls are JSON objects, or a list of them, between an `opening` and a `closing` that may be empty.

    `special` are the special tokens in those two. The template `shows_calls` of earlier turns, or drops them.
    """

    opening: str
    closing: str
    special: frozenset[int]
    shows_calls: bool

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "CallFormat":
        """Found by having the template write a call."""
        asked = [{"role": "user", "content": "?"}]
        said, called = (
            tokenizer.render_chat([*asked, {"role": "assistant"} | reply], [_TOOL], ask=False)
            for reply in ({"content": "\0"}, {"content": "", "tool_calls": [_CALL]})
        )
        header, _, ending = said.partition("\0")
        if shows_calls := called.count(_NAME) > said.count(_NAME):
            start = next(
                (n for n, (a, b) in enumerate(zip(header, called, strict=False)) if a != b), len(header)
            )
            opening, closing = _around_call(called[start:].removesuffix(ending))
        else:
            template = tokenizer.chat_template(with_tools=True)
            opening = next((text for text in _KNOWN_OPENINGS if template and text in template.literals), "")
            closing = "</tool_call>" if opening == "<tool_call>" else ""
        special = tokenizer.special_tokens.intersection(tokenizer.encode(opening + closing))
        return cls(opening, closing, special, shows_calls)

    def as_text(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """A checked message with its calls in its content, for a template that would drop them."""
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message["tool_calls"]]
        if self.closing:
            text = "\n".join(f"{self.opening}\n{call}\n{self.closing}" for call in calls)
        else:
            text = f"[{', '.join(calls)}]"
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return rest | {"content": f"{message['content']}\n{text}".lstrip()}


def _around_call(turn: str) -> tuple[str, str]:
    for bracket in re.finditer(r"[\[{]", turn):
        try:
            value, end = _DECODER.raw_decode(turn, bracket.start())
        except ValueError:
            continue
        if _calls_in(value, [_NAME]):
            return turn[: bracket.start()].strip(), turn[end:].strip()
    raise AbeleError("This model's chat template writes calls of tools in a form other than JSON.")


def _calls_in(value: Any, names: Collection[str]) -> list[Json]:
    """The calls in the protocol's form, or none unless all are calls of functions with these `names`."""
    calls = []
    for call in value if isinstance(value, list) else [value]:
        call = call.get("function", call) if isinstance(call, dict) else None
        if not (isinstance(call, dict) and isinstance(call.get("name"), str) and call["name"] in names):
            return []
        arguments = call.get("arguments", call.get("parameters", {}))
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        # Mistral's templates take only ids of nine letters and digits.
        identity = secrets.token_hex(5)[:9]
        calls.append(
            {"id": identity, "type": "function", "function": {"name": call["name"], "arguments": text}}
        )
    return calls


class CallReader:
    """Splits a reply, as it comes, into its content and its calls of the functions with these `names`.

    What looked like calls and was not stays content, so that nothing is lost.
    """

    def __init__(self, opening: str, closing: str, names: Collection[str]) -> None:
        self._opening, self._closing, self._names = opening, closing, names
        self._held = ""
        self._has_content = self._in_calls = False

    def push(self, text: str) -> str:
        """The content that is now sure."""
        self._held += text
        if self._in_calls:
            return ""
        held, opening = self._held, self._opening
        if not opening:
            self._in_calls = not self._has_content and held.lstrip().startswith(("{", "["))
            end = 0 if self._in_calls else len(held)
        elif (end := held.find(opening)) >= 0:
            self._in_calls = True
        else:
            starts = range(max(0, len(held) - len(opening)), len(held) + 1)
            end = next(start for start in starts if opening.startswith(held[start:]))
        # White space before a call is no part of the content.
        content = held[:end].rstrip()
        self._held, self._has_content = held[len(content) :], self._has_content or bool(content)
        return content

    def finish(self) -> tuple[str, list[Json]]:
        """The rest of the content, and the calls."""
        rest, calls = self._held, []
        while self._in_calls and (start := rest.lstrip()).startswith(self._opening):
            start = start.removeprefix(self._opening).lstrip()
            try:
                value, end = _DECODER.raw_decode(start)
            except (ValueError, RecursionError):
                break
            if not (found := _calls_in(value, self._names)):
                break
            calls += found
            rest = start[end:].lstrip().removeprefix(self._closing)
        return rest if rest.strip() or not calls else "", calls


def schema_of_calls(functions: Sequence[Mapping[str, Any]]) -> Json:
    """The JSON schema of one call of any of `functions`."""
    definitions, calls = {}, []
    for number, function in enumerate(functions):
        place = f"#/$defs/{number}"
        parameters = function.get("parameters") or {"properties": {}, "additionalProperties": False}
        definitions[str(number)] = {"type": "object"} | _moved(parameters, place)
        fields = {"name": {"const": function["name"]}, "arguments": {"$ref": place}}
        calls.append({"properties": fields, "required": list(fields), "additionalProperties": False})
    return {"type": "object", "anyOf": calls, "$defs": definitions}


def _moved(schema: Any, place: str) -> Any:
    """`schema`, whose references to its own parts hold once it is at `place` in another."""
    if isinstance(schema, list):
        return [_moved(item, place) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, place) for key, value in schema.items()}
    if isinstance(target := moved.get("$ref"), str) and target.startswith("#"):
        moved["$ref"] = place + target[1:]
    return moved
