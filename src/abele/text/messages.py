"""The messages of a chat and its tools, in the one form that chat templates are written for."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

from abele.errors import AbeleError

Message = Mapping[str, Any]
Tool = Mapping[str, Any]

# Templates read the first or the second.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text")


def checked_messages(messages: object) -> list[dict[str, Any]]:
    """Copies in which the content is a string, no value is None, and a call's arguments are an object."""
    if not _is_list(messages):
        raise AbeleError(f"A chat must be a list of messages, not {_kind(messages)}.")
    if not messages:
        raise AbeleError("The prompt is empty: a chat needs at least one message.")
    return [checked_message(message, f"Message {n}") for n, message in enumerate(messages, 1)]


def checked_message(message: object, place: str) -> dict[str, Any]:
    """One of those, which errors call `place`."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise AbeleError(f'{place} needs a "role" that is a string.')
    checked = {key: value for key, value in message.items() if value is not None}
    calls = checked.pop("tool_calls", [])
    if not _is_list(calls):
        raise AbeleError(f'{place} has "tool_calls" that are {_kind(calls)}, not a list.')
    if calls:
        checked["tool_calls"] = [_checked_call(call, place) for call in calls]
    if reasoning := next((checked[key] for key in REASONING_KEYS if key in checked), None):
        checked = {"thinking": reasoning} | checked | {"reasoning_content": reasoning}
    if "content" not in message and not calls:
        raise AbeleError(f'{place} needs a "content" that is a string.')
    return checked | {"content": _text_of(checked.get("content", ""), place)}


def checked_tools(tools: object) -> list[dict[str, Any]] | None:
    """Copies of the descriptions of functions, or None if there are none."""
    if tools is None:
        return None
    if not _is_list(tools):
        raise AbeleError(f"The tools must be a list, not {_kind(tools)}.")
    for number, tool in enumerate(tools, 1):
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise AbeleError(f'Tool {number} must describe a function, with a "name" that is a string.')
    return [dict(tool) for tool in tools] or None


def _text_of(content: object, place: str) -> str:
    if isinstance(content, str):
        return content
    if not _is_list(content):
        raise AbeleError(
            f'{place} needs a "content" that is a string or a list of parts, not {_kind(content)}.'
        )
    texts = []
    for part in content:
        if isinstance(part, Mapping) and part.get("type", "text") not in _TEXT_PARTS:
            raise AbeleError(f"{place} has a part of type {part['type']!r}, and only text can be read.")
        texts.append(part.get("text") if isinstance(part, Mapping) else part)
        if not isinstance(texts[-1], str):
            raise AbeleError(f'{place} has a part with no "text" that is a string.')
    return "".join(map(str, texts))


def _checked_call(call: object, place: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise AbeleError(f'{place} has a tool call with no "name" that is a string.')
    assert isinstance(call, Mapping)
    arguments = function.get("arguments") or {}
    # OpenAI's protocol carries them as JSON text, which a template would quote a second time.
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise AbeleError(
                f"{place} has a tool call whose arguments are not valid JSON: {error}."
            ) from error
    if not isinstance(arguments, Mapping):
        raise AbeleError(f"{place} has a tool call whose arguments are {_kind(arguments)}, not an object.")
    outer = call if "function" in call else {"id": call.get("id"), "type": "function"}
    outer = {key: value for key, value in outer.items() if value is not None}
    return outer | {"function": {"name": function["name"], "arguments": arguments}}


def _is_list(value: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _kind(value: object) -> str:
    return f"of type {type(value).__name__}"
