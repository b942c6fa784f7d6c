"""From a text or from chats to the windows of tokens that are trained on or held out."""

import hashlib
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Self

import numpy as np

from abele.architectures.architecture import Architecture
from abele.errors import AbeleError
from abele.finetuning.chats import Chat, Example, examples_of
from abele.finetuning.data_files import Data
from abele.text.tokenizer import Tokenizer
from abele.text.windows import tokens_of
from popxl.extend import require_memory

_SHORTEST_USUAL_CONTEXT = 16
_HELD_OUT_ONE_IN = 10
_MOST_HELD_OUT = 32
_ANY_DAY = datetime(2000, 1, 1)
# More tokens than another date adds to a prompt.
_ROOM_FOR_DATE = 16


@dataclass(frozen=True)
class Windows:
    """Int32 `tokens (count, context)`, and whether the loss of predicting each is `counted`."""

    tokens: np.ndarray
    counted: np.ndarray

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: slice | np.ndarray) -> Self:
        return type(self)(self.tokens[index], self.counted[index])

    def shares(self) -> np.ndarray:
        """The part that the prediction made at each position has in the mean loss of all the windows."""
        counted = np.pad(self.counted[:, 1:], ((0, 0), (0, 1)))
        return (counted / counted.sum()).astype(np.float32)

    def batch(self, step: int, size: int, seed: int) -> Self:
        """The windows for the step after `step` others. Each pass over them has an order of its own."""
        passes, places = np.divmod(np.arange(step * size, (step + 1) * size), len(self))
        orders = {n: np.random.default_rng([seed, n]).permutation(len(self)) for n in set(passes)}
        return self[np.array([orders[n][place] for n, place in zip(passes, places, strict=True)])]


@dataclass(frozen=True)
class Dataset:
    """The windows, a `description` of where they came from, and a `digest` by which a run knows its data."""

    training: Windows
    held_out: Windows
    description: str
    digest: str

    @property
    def context(self) -> int:
        return self.training.tokens.shape[1]


def cut(
    data: Data, tokenizer: Tokenizer, stops: Collection[int], architecture: Architecture, context: int | None
) -> Dataset:
    """Windows of `context` tokens, by default as many as suit the data. Its last tenth is held out.

    `stops` are the tokens at which generation ends a reply.
    """
    usual = architecture.window_length(context)
    if isinstance(data.content, str):
        tokens = tokens_of(data.content, tokenizer)
        shortened = max(_SHORTEST_USUAL_CONTEXT, len(tokens) // _HELD_OUT_ONE_IN)
        training, held_out = _cut_text(tokens, context or min(usual, shortened))
        dataset = Dataset(training, held_out, data.description, _digest(training, held_out))
    else:
        dataset = _cut_chats(data.content, data.description, tokenizer, stops, context, architecture.context)
    architecture.check_tokens((dataset.training.tokens.max(), dataset.held_out.tokens.max()), "data")
    return dataset


def _digest(*parts: Windows) -> str:
    digest = hashlib.sha256()
    for windows in parts:
        digest.update(windows.tokens.astype("<i4").tobytes() + windows.counted.tobytes())
    return digest.hexdigest()


def _held_out(count: int) -> int:
    return min(_MOST_HELD_OUT, max(1, count // _HELD_OUT_ONE_IN))


def _cut_text(tokens: np.ndarray, context: int) -> tuple[Windows, Windows]:
    if len(tokens) < 2 * context:
        raise AbeleError(
            f"There is too little text: {len(tokens)} tokens, where a window of {context} is needed to "
            "train on, and one to hold out."
        )
    end = len(tokens) - _held_out(len(tokens) // context) * context
    # The last training window reaches back into the one before, so that it is full.
    training = np.stack([tokens[min(s, end - context) :][:context] for s in range(0, end, context)])
    held_out = tokens[end:].reshape(-1, context)
    return Windows(training, np.ones(training.shape, bool)), Windows(held_out, np.ones(held_out.shape, bool))


def _cut_chats(
    chats: Sequence[Chat],
    description: str,
    tokenizer: Tokenizer,
    stops: Collection[int],
    context: int | None,
    model_context: int,
) -> Dataset:
    if len(chats) < 2:
        raise AbeleError("There is too little data: one chat is needed to train on, and one to hold out.")
    now = datetime.now()
    examples = [examples_of(chat, tokenizer, stops, now) for chat in chats]
    # A run must resume on another day, so neither its digest nor its windows' length can follow the date.
    is_dated = any(
        template and "strftime_now" in template.names
        for template in map(tokenizer.chat_template, (False, True))
    )
    undated = [examples_of(chat, tokenizer, stops, _ANY_DAY) for chat in chats] if is_dated else examples

    needs = [max(int(np.flatnonzero(each.counted)[-1]) + 1 for each in of_chat) for of_chat in examples]
    if context is None:
        if max(needs) > model_context:
            raise AbeleError(
                f"{chats[int(np.argmax(needs))].place} has {max(needs)} tokens, and the model's context is "
                f"{model_context}. Shorten the chat, or give a context to have it cut into windows that do "
                "not see its start."
            )
        longest = max(len(each.tokens) for of_chat in undated for each in of_chat)
        context = min(model_context, max(longest + _ROOM_FOR_DATE * is_dated, *needs))
    if too_long := sum(need > context for need in needs):
        description += (
            f"; {too_long:,} cut into windows that do not see their start, as they need more context"
        )

    kept = len(chats) - _held_out(len(chats))
    parts = slice(kept), slice(kept, None)
    training, held_out = (_windows(examples[part], context) for part in parts)
    digest = _digest(*(_windows(undated[part], context, whole_turns=True) for part in parts))
    return Dataset(training, held_out, description, digest)


def _windows(chats: Sequence[list[Example]], context: int, whole_turns: bool = False) -> Windows:
    """`whole_turns` count in the digest, as version 1 of the training state has it."""
    pieces = [
        piece
        for each in itertools.chain.from_iterable(chats)
        for piece in _pieces(each.tokens, each.turns if whole_turns else each.counted, context)
    ]
    require_memory(5 * len(pieces) * context, f"Padding {len(chats):,} chats to {context:,} tokens")
    windows = Windows(*(np.zeros((len(pieces), context), dtype) for dtype in (np.int32, bool)))
    for row, (tokens, counted) in enumerate(pieces):
        windows.tokens[row, : len(tokens)], windows.counted[row, : len(tokens)] = tokens, counted
    return windows


def _pieces(tokens: np.ndarray, counted: np.ndarray, context: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    # Nothing predicts a window's first token, so that is the last of the window before.
    for start in range(0, len(tokens) - 1, context - 1):
        if counted[start + 1 : start + context].any():
            yield tokens[start : start + context], counted[start : start + context]
