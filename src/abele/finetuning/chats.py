"""From a chat to tokens: each reply, after exactly the prompt that generation would give it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np

from abele.errors import AbeleError
from abele.text.control_tokens import unmarked
from abele.text.messages import REASONING_KEYS, Message, Tool
from abele.text.tokenizer import Tokenizer

# These stand in for text, to show where a template puts it. No filter changes digits.
_CONTENT, _QUESTION_END = "70413865920731", "28150937466182"
# What joins a tool's result to its call, which a template need not show.
_LINKS = ("tool_call_id", "name")
# Enough of a prompt's end to hold what it opens the reply with, such as `<think>`.
_OPENING = 100


@dataclass(frozen=True)
class Chat:
    """A conversation from `place` in a file. The replies at the indices in `learned` are trained on.

    `system_key` is the key of the record that gave the first message, if one did.
    """

    messages: list[dict[str, Any]]
    learned: list[int]
    place: str
    tools: list[Tool] | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    system_key: str | None = None


@dataclass(frozen=True)
class Example:
    """Int32 `tokens`, which of them are `counted` in the loss, and which are in the `turns` that hold those.

    A turn goes on after its end token, with what the template puts before the next one.
    """

    tokens: np.ndarray
    counted: np.ndarray
    turns: np.ndarray


class _Turn(NamedTuple):
    """The tokens of a prompt and its turn, with the reply from `start` to `end`."""

    tokens: list[int]
    start: int
    end: int


def examples_of(chat: Chat, tokenizer: Tokenizer, stops: Collection[int], now: datetime) -> list[Example]:
    """One example for as long as each prompt goes on from the reply before, and a new one where it does not.

    A reply ends with its first token of `stops`. A template that asks for the time is told that it is `now`.
    """
    try:
        return list(_Encoder(chat, tokenizer, stops, now).examples())
    except AbeleError as error:
        raise AbeleError(f"{chat.place}: {error}") from error


class _Encoder:
    def __init__(self, chat: Chat, tokenizer: Tokenizer, stops: Collection[int], now: datetime) -> None:
        self._chat, self._tokenizer, self._stops = chat, tokenizer, stops
        self._variables = {"strftime_now": now.strftime, **chat.variables}

    def examples(self) -> Iterator[Example]:
        messages, turns = self._chat.messages, list[_Turn]()
        self._check_system()
        for index in range(len(messages)):
            self._check_keys(index)
        for index in self._chat.learned:
            turn = self._turn(index)
            if turns and not _goes_on(turn.tokens[: turn.start], turns[-1]):
                yield _example(turns[-1].tokens, turns)
                turns = []
            turns.append(turn)
        tokens = turns[-1].tokens
        if self._chat.learned[-1] < len(messages) - 1:
            whole = self._tokenizer.encode_rendered(self._render(messages))
            tokens = whole if _goes_on(whole, turns[-1]) else tokens
        yield _example(tokens, turns)

    def _render(self, messages: list[Any], ask: bool = False) -> str:
        return self._tokenizer.render_chat(messages, self._chat.tools, self._variables, ask)

    def _check_system(self) -> None:
        if self._chat.system_key is None:
            return
        system, *history = self._chat.messages[: self._chat.learned[0]]
        if _CONTENT not in self._render([system | {"content": _CONTENT}, *history], ask=True):
            raise AbeleError(
                f'The record has "{self._chat.system_key}", which this model\'s chat template leaves out. '
                "Remove it, or put it in the first message."
            )

    def _check_keys(self, index: int) -> None:
        """Require that each further key of a message makes a difference to the text."""
        message = self._chat.messages[index]
        usual = ("role", "content", *(_LINKS if message["role"] == "tool" else ()))
        for key in [key for key in message if key not in usual]:
            same = REASONING_KEYS if key in REASONING_KEYS else (key,)
            without = {other: value for other, value in message.items() if other not in same}
            history, ask = self._chat.messages[:index], message["role"] != "assistant"
            if self._render([*history, message], ask) == self._render([*history, without], ask):
                raise AbeleError(
                    f'Message {index + 1} has "{key}", which this model\'s chat template leaves out. '
                    "Remove it, or put it in the content."
                )

    def _turn(self, index: int) -> _Turn:
        history, reply = self._chat.messages[:index], self._chat.messages[index]
        prompt, whole = self._render(history, ask=True), self._render([*history, reply])
        _, found, ending = self._render([*history, _said(_CONTENT)]).rpartition(_CONTENT)
        if not found:
            raise AbeleError("This model's chat template leaves out the assistant's replies.")
        text = whole[len(prompt) :]
        if not (whole.startswith(prompt) and _holds(prompt[-_OPENING:] + text, reply["content"])):
            text = self._realigned(index, prompt)

        before = self._tokenizer.encode_rendered(prompt)
        if not before:
            raise AbeleError(f"The prompt for message {index + 1} is empty.")
        tokens = self._continuation(prompt, before, text)
        end = self._end(tokens, self._tokenizer.encode(ending), index)
        if end is None:
            # Generation stops only at an end token, which this template does not write.
            eos = self._tokenizer.eos_token_id
            last = [eos] if eos is not None and eos in self._stops else sorted(self._stops)[:1]
            tokens = self._continuation(prompt, before, text.rstrip()) + last
            end = len(tokens)
        return _Turn(before + tokens, len(before), len(before) + end)

    def _realigned(self, index: int, prompt: str) -> str:
        """The text of a turn, under a template that changes the chat once the reply is a part of it.

        It may move the system text, open the reply otherwise in a prompt, or drop the reply's reasoning. So
        only what follows the message before the reply is compared.
        """
        *earlier, last, reply = self._chat.messages[: index + 1]
        history = [*earlier, last | {"content": last["content"] + _QUESTION_END}]
        asked, probe, whole = (
            self._render(history + replies, ask=not replies).rpartition(_QUESTION_END)[2]
            for replies in ([], [_said(_CONTENT)], [reply])
        )
        header, _, ending = probe.rpartition(_CONTENT)
        opening = asked[_shared(asked, header) :]
        # Where the model takes over in the header: at the prompt's end, or else before a space that it lacks.
        start = len(asked) if not opening else len(header if prompt[-1:].isspace() else header.rstrip())
        text, content = whole[min(start, _shared(whole, header)) :], reply["content"]
        if not _holds(asked + text, content):
            if "tool_calls" in reply:
                raise AbeleError(
                    f'Message {index + 1} has both "content" and "tool_calls", and this model\'s chat '
                    "template leaves out the content."
                )
            if _holds(content, text.removeprefix(header[start:]).removesuffix(ending)):
                text = header[start:] + self._tokenizer.reply_text(content.strip()) + ending
        if opening.strip() and text.lstrip().startswith(opening.strip()):
            text = text.lstrip().removeprefix(opening.strip())
            return text.lstrip() if opening[-1].isspace() else text
        return text

    def _continuation(self, prompt: str, before: list[int], text: str) -> list[int]:
        """The tokens of `text` after `before`, which are those of `prompt`."""
        tokenizer = self._tokenizer
        encode = tokenizer.encode_rendered if tokenizer.has_chat_template else tokenizer.encode
        tokens = tokenizer.encode_rendered(prompt + text)
        if tokens[: len(before)] == before:
            return tokens[len(before) :]
        # A token would cross from the prompt into the reply. Alone, the reply might gain a space in front.
        for stand_in in ("\n", "0", "\0"):
            before, tokens = encode(stand_in), encode(stand_in + text)
            if before and tokens[: len(before)] == before:
                return tokens[len(before) :]
        return encode(text)

    def _end(self, tokens: list[int], ending: list[int], index: int) -> int | None:
        """How many of a turn's `tokens` go up to its end token, given the `ending` of any turn."""
        stops = [place for place, token in enumerate(tokens) if token in self._stops]
        if not self._tokenizer.has_chat_template:
            return len(tokens) if stops[-1:] == [len(tokens) - 1] else None
        if len(stops) > max(1, sum(token in self._stops for token in ending)):
            raise AbeleError(
                f"This model's chat template puts an end token inside the reply of message {index + 1}, "
                "where generation would stop."
            )
        if stops:
            return stops[0] + 1
        special = self._tokenizer.special_tokens
        places = [place for place, token in enumerate(tokens) if token in special]
        in_ending = min(len(places), sum(token in special for token in ending))
        return places[-in_ending] + 1 if in_ending else None


def _said(content: str) -> Message:
    return {"role": "assistant", "content": content}


def _holds(text: str, part: str) -> bool:
    """Whether `part` is in `text`, apart from white space, which templates lay out in their own way."""
    return "".join(unmarked(part).split()) in "".join(unmarked(text).split())


def _shared(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the start that they have in common."""
    differences = (place for place, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _goes_on(tokens: list[int], turn: _Turn) -> bool:
    return tokens[: turn.end] == turn.tokens[: turn.end]


def _example(tokens: list[int], turns: list[_Turn]) -> Example:
    counted, in_turn = np.zeros((2, len(tokens)), bool)
    for turn in turns:
        counted[turn.start : turn.end] = True
        in_turn[turn.start : _shared(tokens, turn.tokens)] = True
    return Example(np.array(tokens, np.int32), counted, in_turn)
