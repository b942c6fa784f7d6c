"""Reading a file of training data, which is a text or JSON Lines of chats."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from abele._files import read_text
from abele.errors import AbeleError
from abele.text.tokenizer import Message, Tokenizer

_CHAT_SUFFIXES = (".jsonl", ".ndjson", ".json")
_CHAT_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_ROLES = ("system", "user", "assistant", "tool")
_EXAMPLE = '{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}'


@dataclass(frozen=True)
class Chat:
    """A conversation, and the `place` in a file that it comes from."""

    messages: Sequence[Message]
    place: str

    def encode(self, tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
        """Its tokens under the model's chat template, and which of them are the assistant's replies."""
        messages = self.messages
        try:
            tokens = np.array(tokenizer.encode_chat(messages, ask=False), np.int32)
            is_reply = np.zeros(len(tokens), bool)
            for turn in range(1, len(messages)):
                if messages[turn]["role"] == "assistant":
                    start = _shared_length(tokens, tokenizer.encode_chat(messages[:turn]))
                    end = _shared_length(tokens, tokenizer.encode_chat(messages[: turn + 1], ask=False))
                    is_reply[start:end] = True
        except AbeleError as error:
            raise AbeleError(f"{self.place}: {error}") from error
        if not is_reply[1:].any():
            raise AbeleError(f"{self.place} has no reply from the assistant to learn from.")
        return tokens, is_reply


def read_data(path: Path) -> str | list[Chat]:
    """The chats in a file that is named as JSON or starts as it, and otherwise its text."""
    text = read_text(path)
    if path.suffix.lower() not in _CHAT_SUFFIXES and not _CHAT_START.match(text):
        return text
    # Not `splitlines`, which also splits at characters that a JSON string may hold.
    lines = enumerate(text.split("\n"), 1)
    return [_parse(line, f"{path}, line {number}") for number, line in lines if line.strip()]


def _parse(line: str, place: str) -> Chat:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg}, at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise AbeleError(f"{place} is not valid JSON: {cause}. Each line must be one whole chat.") from error
    messages = record.get("messages") if isinstance(record, dict) else record
    if not isinstance(messages, list) or not messages:
        raise AbeleError(f"{place} has no list of messages. A line looks like {_EXAMPLE}")
    return Chat([_checked(message, f"{place}, message {n}") for n, message in enumerate(messages, 1)], place)


def _checked(message: Any, place: str) -> Message:
    for key in ("role", "content"):
        if not isinstance(message, dict) or not isinstance(message.get(key), str):
            raise AbeleError(f'{place} needs a "{key}" that is a string.')
    role = message["role"].strip().lower()
    if role not in _ROLES:
        raise AbeleError(f"{place} has the role {message['role']!r}, which is none of {', '.join(_ROLES)}.")
    return {**message, "role": role}


def _shared_length(tokens: np.ndarray, others: Sequence[int]) -> int:
    length = min(len(tokens), len(others))
    return int(np.append(tokens[:length] != others[:length], True).argmax())
