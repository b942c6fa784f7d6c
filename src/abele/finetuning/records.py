"""What one record of training data means, in each of the forms that data sets use."""

import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from abele.errors import AbeleError
from abele.finetuning.chats import Chat
from abele.text.messages import REASONING_KEYS, checked_message, checked_tools

# A form is the keys that a record must have. The reply's comes last, and the others' text makes the prompt.
_CHAT_FORMS = [("messages",), ("conversations",), ("conversation",)]
_PAIR_FORMS = [
    *(
        ("instruction", *detail, reply)
        for detail in (["input"], ["context"], [])
        for reply in ("output", "response")
    ),
    *(("prompt", reply) for reply in ("completion", "response", "output", "answer")),
    ("question", "answer"),
    ("question", "response"),
    ("query", "response"),
    ("input", "output"),
    ("user", "assistant"),
]
TEXT_FORM = ("text",)
_FORMS = [*_CHAT_FORMS, *_PAIR_FORMS, TEXT_FORM]
FORMS_IN_WORDS = (
    '"messages"; "conversations"; "prompt" and "completion"; "instruction", "input" and "output"; '
    '"question" and "answer"; or "text"'
)
# These say where a record is from or what it is about, and nothing of what to learn.
_LABELS = {
    *("", "id", "idx", "index", "uuid", "prompt_id", "conversation_id", "source", "dataset", "url"),
    *("category", "topic", "tags", "lang", "language", "split", "license", "meta", "metadata"),
    *("timestamp", "created_at", "parallel_tool_calls"),
}
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
}
_MESSAGE_KEYS = {"from": "role", "value": "content"}


class Record(NamedTuple):
    """A text or a chat, the `form` that it had, and the `labels` that were left out."""

    content: str | Chat
    form: tuple[str, ...]
    labels: set[str]


def form_of(keys: Collection[str]) -> tuple[str, ...] | None:
    return next((form for form in _FORMS if all(key in keys for key in form)), None)


def name_of(form: tuple[str, ...]) -> str:
    known_as = {"conversations": " (ShareGPT)", "instruction": " (Alpaca)"}.get(form[0], "")
    return "/".join(form) + (" pairs" if form in _PAIR_FORMS else "") + known_as


def is_message(value: object) -> bool:
    return isinstance(value, dict) and any(key.strip().lower() in ("role", "from") for key in value)


def read_record(value: object, place: str) -> Record:
    """Every key of `value` is used, is a known label, or is refused."""
    if isinstance(value, list):
        value = {"messages": value}
    if not isinstance(value, dict):
        raise AbeleError(f"{place} is not an object. A record has {FORMS_IN_WORDS}.")
    if _has_nul(value):
        raise AbeleError(f"{place} has a NUL character, as text does that was UTF-16 and was misread.")
    fields = _fields(value, place)
    form = form_of(fields)
    if form is None:
        found = ", ".join(f'"{key}"' for key in fields) or "no keys"
        raise AbeleError(f"{place} has {found}. A record has {FORMS_IN_WORDS}.")

    content: str | Chat
    if form == TEXT_FORM:
        content, copies = _text(fields.pop("text"), "text", place), []
    else:
        content = _chat(fields, form, place)
        copies = [key for key in ("prompt", "text") if _repeats(fields.get(key), content)]
    for key, unused in fields.items():
        if key not in _LABELS and key not in copies and not key.startswith("unnamed: ") and unused != "":
            raise AbeleError(
                f'{place} has "{key}", which fine-tuning has no use for beside {" and ".join(form)}. '
                "Remove it, or put it in the text."
            )
    return Record(content, form, {key for key, unused in fields.items() if key and unused != ""})


def _fields(value: Mapping[str, Any], place: str, names: Mapping[str, str] = {}) -> dict[str, Any]:
    """`value` without its nulls, and with its keys in lower case and under their other `names`."""
    fields = {}
    for key, item in value.items():
        name = names.get(key.strip().lower(), key.strip().lower())
        if item is not None:
            if name in fields:
                raise AbeleError(f'{place} has "{name}" twice.')
            fields[name] = item
    return fields


def _chat(fields: dict[str, Any], form: tuple[str, ...], place: str) -> Chat:
    """Takes the keys that it uses out of `fields`."""
    if form in _CHAT_FORMS:
        given = _structure(fields.pop(form[0]), form[0], list, place)
    else:
        given = _history(fields.pop("history", ""), place) + _pair([fields.pop(k) for k in form], form, place)
    pairs = [_message(message, f"{place}, message {n}") for n, message in enumerate(given, 1)]
    if not any(message["role"] == "assistant" for message, _ in pairs[1:]):
        raise AbeleError(f"{place} has no reply from the assistant to learn from.")

    key = "system" if "system" in fields else "system_prompt"
    if (system := fields.pop(key, "")) != "":
        first = _message({"role": "system", "content": system}, f'{place}, "{key}"')
        if pairs[0][0]["role"] != "system":
            pairs.insert(0, first)
        elif pairs[0] != first:
            raise AbeleError(f'{place} has both "{key}" and another system message.')
    tools = _structure(fields.pop("tools", ""), "tools", list, place)
    variables = _structure(fields.pop("chat_template_kwargs", ""), "chat_template_kwargs", dict, place)
    weight = _weight(fields.pop("weight", 1), place)
    # Generation never writes the first message.
    learned = [index for index, (_, is_learned) in enumerate(pairs) if index and is_learned and weight]
    try:
        checked_tools(tools)
    except AbeleError as error:
        raise AbeleError(f"{place}: {error}") from error
    return Chat(
        [message for message, _ in pairs], learned, place, tools or None, variables, key if system else None
    )


def _pair(values: list[Any], form: tuple[str, ...], place: str) -> list[Any]:
    *asked, reply = values
    if _are_messages(asked[0]) and len(asked) == 1:
        prompt = [message | {"weight": 0} for message in asked[0]]
    else:
        texts = [_text(value, key, place) for key, value in zip(form, asked, strict=False)]
        prompt = [{"role": "user", "content": "\n\n".join(text for text in texts if text.strip())}]
    if _are_messages(reply):
        return prompt + reply
    return [*prompt, {"role": "assistant", "content": _text(reply, form[-1], place)}]


def _history(value: object, place: str) -> list[Any]:
    pairs = _structure(value, "history", list, place)
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise AbeleError(f'{place} needs a "history" that is a list of pairs, each a prompt and its reply.')
    return [message for pair in pairs for message in _pair(pair, ("history", "history"), place)]


def _message(value: object, place: str) -> tuple[dict[str, Any], bool]:
    """A message in the plain form, and whether it is a reply to learn."""
    fields = _fields(value, place, _MESSAGE_KEYS) if isinstance(value, dict) else {}
    if isinstance(value, dict) and None in (value.get("content", ""), value.get("value", "")):
        fields.setdefault("content", "")
    if not isinstance(fields.get("role"), str):
        raise AbeleError(f'{place} needs a "role" that is a string.')
    given = fields["role"].strip().lower()
    if given not in _ROLES:
        raise AbeleError(
            f"{place} has the role {fields['role']!r}, which is none of system, user, assistant and tool."
        )
    if given == "function_call":
        calls = _structure(fields.pop("content", ""), "function_call", dict | list, place)
        fields["tool_calls"] = calls if isinstance(calls, list) else [calls]
    role = fields["role"] = _ROLES[given]
    is_learned = _weight(fields.pop("weight", role == "assistant"), place)
    if is_learned and role != "assistant":
        raise AbeleError(f'{place} has a "weight" of 1, and only the assistant\'s replies can be learned.')
    fields = {key: item for key, item in fields.items() if key == "content" or item not in ("", [])}
    message = checked_message(fields, place)
    says_something = message["content"].strip() or message.keys() & {"tool_calls", *REASONING_KEYS}
    return message, is_learned and bool(says_something)


def _weight(value: object, place: str) -> bool:
    if value not in (0, 1, "0", "1", "0.0", "1.0", ""):
        raise AbeleError(f'{place} has the "weight" {value!r}, which must be 0 or 1.')
    return value not in (0, "0", "0.0")


def _text(value: object, key: str, place: str) -> str:
    # Exports from a spreadsheet hold an answer such as 4 as a number.
    if isinstance(value, bool) or not isinstance(value, str | int | float) or value != value:
        raise AbeleError(f'{place} needs a "{key}" that is a string.')
    return str(value)


def _structure(value: object, key: str, kind: Any, place: str) -> Any:
    """A list or an object, which tables and some data sets hold as JSON text."""
    if value == "":
        return {} if kind is dict else []
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise AbeleError(f'{place} has a "{key}" that is not valid JSON: {error}.') from error
    if not isinstance(value, kind):
        raise AbeleError(f'{place} needs a "{key}" that is {"a list" if kind is list else "an object"}.')
    return value


def _are_messages(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_message, value))


def _repeats(value: object, chat: Chat) -> bool:
    """Whether `value` is a copy of the first prompt, or of the whole record in some layout."""
    if not isinstance(value, str):
        return False
    asked = [message["content"] for message in chat.messages if message["role"] == "user"]
    reply = chat.messages[-1]["content"].strip()
    return value in asked[:1] or (reply in value and all(t.split("\n")[0].strip() in value for t in asked))


def _has_nul(value: object) -> bool:
    waiting = [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, str) and "\0" in item:
            return True
        waiting += item.values() if isinstance(item, dict) else item if isinstance(item, list) else ()
    return False
