"""Reading a file of training data, which is a text, a table or JSON."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from abele._files import read_text
from abele.errors import AbeleError
from abele.finetuning.chats import Chat
from abele.finetuning.records import FORMS_IN_WORDS, form_of, is_message, name_of, read_record
from abele.finetuning.tables import find_header, rows_of

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".psv")
_JSON_START = re.compile(r'\s*(\[\s*){0,2}\{\s*"')
# Files that were joined have byte order marks in the middle, and the lines of a list end in commas.
_BETWEEN_VALUES = re.compile(r"[\s\ufeff,]*")


@dataclass(frozen=True)
class Data:
    """A text or chats, and a `description` of how their file was read."""

    content: str | list[Chat]
    description: str


def read_data(path: Path) -> Data:
    """The kind of file is known from its name, or else from how it starts."""
    text, suffix = read_text(path), path.suffix.lower()
    is_table = suffix in _TABLE_SUFFIXES
    if suffix in _JSON_SUFFIXES or _JSON_START.match(text):
        records = list(_json_records(text, str(path)))
        is_array = any(", record " in place.removeprefix(str(path)) for _, place in records[:1])
        return _gathered(records, "a JSON array" if is_array else "JSON Lines", path)
    if header := find_header(text, is_table):
        return _gathered(rows_of(text, header, str(path)), str(header), path)
    if is_table:
        first = text.lstrip().partition("\n")[0]
        raise AbeleError(
            f"{path} starts with {first[:80]!r}, and a table needs a header with the columns "
            f"{FORMS_IN_WORDS}. To learn it as plain text, name it .txt."
        )
    return Data(text, "plain text")


def _gathered(values: Iterable[tuple[Any, str]], kind: str, path: Path) -> Data:
    texts, chats, forms, labels = [], [], dict[str, None](), set()
    for value, place in values:
        content, form, left_out = read_record(value, place)
        if isinstance(content, str):
            texts.append(content)
        else:
            chats.append(content)
        if texts and chats:
            raise AbeleError(f"{place} is not like the records before it: a file holds texts or chats.")
        forms[name_of(form)] = None
        labels |= left_out
    if not forms:
        raise AbeleError(f"There is too little data: {path} has no records.")

    useful = [chat for chat in chats if chat.learned]
    count = _counted(len(texts), "text") if texts else _counted(len(useful), "chat")
    description = f"{count} from {kind}, read from {' and '.join(forms)}"
    if labels:
        description += f"; not used: {', '.join(sorted(labels))}"
    if len(useful) < len(chats):
        first = next(chat.place for chat in chats if not chat.learned)
        if not useful:
            raise AbeleError(f"{first} has no reply to learn from: each is empty, or has a weight of 0.")
        description += (
            f"; {len(chats) - len(useful):,} left out, whose replies are all empty or of weight 0, "
            f"the first at {first.removeprefix(f'{path}, ')}"
        )
    return Data(useful or "\n\n".join(text for text in texts if text.strip()), description)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _json_records(text: str, name: str) -> Iterator[tuple[Any, str]]:
    """The records in any number of JSON values, each of which is one record or a list of them."""
    decoder, end, line = json.JSONDecoder(object_pairs_hook=_object), 0, 1
    while (between := _BETWEEN_VALUES.match(text, end)) and (start := between.end()) < len(text):
        line += text.count("\n", end, start)
        place = f"{name}, line {line}"
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')}, at line {error.lineno}, column {error.colno}"
            raise AbeleError(f"{place} is not valid JSON: {cause}.") from error
        except (ValueError, RecursionError) as error:
            raise AbeleError(f"{place} is not valid JSON: {error}.") from error
        records = _listed(value)
        if records is None:
            yield value, place
        else:
            where = name if line == 1 else place
            yield from ((record, f"{where}, record {number}") for number, record in enumerate(records, 1))
        line += text.count("\n", start, end)


def _listed(value: Any) -> list[Any] | None:
    """The records in a list, which may be the only value of an object, or None if `value` is one record."""
    if isinstance(value, dict) and len(value) == 1:
        (inner,) = value.values()
        return inner if isinstance(inner, list) and any(map(_is_record, inner)) else None
    return value if isinstance(value, list) and not any(map(is_message, value)) else None


def _is_record(value: Any) -> bool:
    if isinstance(value, dict):
        return not is_message(value) and form_of([key.strip().lower() for key in value]) is not None
    return isinstance(value, list) and any(map(is_message, value))


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f'an object has the key "{next(key for key in value if keys.count(key) > 1)}" twice')
    return value
