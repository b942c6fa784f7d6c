"""From a text or from chats to the windows of tokens that are trained on or held out."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from abele.errors import AbeleError
from abele.finetuning.chats import Chat
from abele.models.architecture import Architecture
from abele.text.tokenizer import Tokenizer
from abele.text.windows import tokens_of
from popxl.extend import require_memory

_SHORTEST_USUAL_CONTEXT = 16
_HELD_OUT_ONE_IN = 10
_MOST_HELD_OUT = 32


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
    training: Windows
    held_out: Windows

    @property
    def context(self) -> int:
        return self.training.tokens.shape[1]

    def digest(self) -> str:
        digest = hashlib.sha256()
        for windows in (self.training, self.held_out):
            digest.update(windows.tokens.astype("<i4").tobytes() + windows.counted.tobytes())
        return digest.hexdigest()


def cut(
    data: str | Sequence[Chat], tokenizer: Tokenizer, architecture: Architecture, context: int | None
) -> Dataset:
    """Windows of `context` tokens, by default as many as suit the data. Its last tenth is held out."""
    longest = architecture.window_length(context)
    if isinstance(data, str):
        tokens = tokens_of(data, tokenizer)
        shortened = max(_SHORTEST_USUAL_CONTEXT, len(tokens) // _HELD_OUT_ONE_IN)
        dataset = _cut_text(tokens, context or min(longest, shortened))
    else:
        if len(data) < 2:
            raise AbeleError("There is too little data: one chat is needed to train on, and one to hold out.")
        chats = [chat.encode(tokenizer) for chat in data]
        context = context or min(longest, max(len(tokens) for tokens, _ in chats))
        kept = len(chats) - _held_out(len(chats))
        dataset = Dataset(_cut_chats(chats[:kept], context), _cut_chats(chats[kept:], context))
    architecture.check_tokens((dataset.training.tokens.max(), dataset.held_out.tokens.max()), "data")
    return dataset


def _held_out(count: int) -> int:
    return min(_MOST_HELD_OUT, max(1, count // _HELD_OUT_ONE_IN))


def _cut_text(tokens: np.ndarray, context: int) -> Dataset:
    if len(tokens) < 2 * context:
        raise AbeleError(
            f"There is too little text: {len(tokens)} tokens, where a window of {context} is needed to "
            "train on, and one to hold out."
        )
    end = len(tokens) - _held_out(len(tokens) // context) * context
    # The last training window reaches back into the one before, so that it is full.
    training = np.stack([tokens[min(s, end - context) :][:context] for s in range(0, end, context)])
    return Dataset(
        *(Windows(t, np.ones(t.shape, bool)) for t in (training, tokens[end:].reshape(-1, context)))
    )


def _cut_chats(chats: Sequence[tuple[np.ndarray, np.ndarray]], context: int) -> Windows:
    pieces = list(itertools.chain.from_iterable(_pieces(*chat, context) for chat in chats))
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
