"""Tokenising a long text, and cutting it into the windows that judge or calibrate a model."""

import re
from collections.abc import Iterator

import numpy as np

from abele.errors import AbeleError
from abele.text.tokenizer import Tokenizer

_PIECE_CHARACTERS = 2**18
# How much text on each side of a cut is taken to decide the tokens there.
_MARGIN = 2**10
# Scripts that have no spaces have punctuation of their own.
_WORD_END = re.compile(r"\S(?=\s)|\w(?=[^\w\x00-\x7f])")


def cut_windows(text: str, tokenizer: Tokenizer, length: int, most: int | None) -> np.ndarray:
    """Int32 `(count, length)`: up to `most` whole, consecutive windows of `text`, with no special tokens."""
    if most is not None and most < 1:
        raise AbeleError(f"At least one window is needed, not {most}.")
    tokens = tokens_of(text, tokenizer, most and most * length)
    if len(tokens) < length:
        raise AbeleError(f"There is too little text: {len(tokens)} tokens, where one window needs {length}.")
    return tokens[: len(tokens) // length * length].reshape(-1, length)


def tokens_of(text: str, tokenizer: Tokenizer, most: int | None = None) -> np.ndarray:
    """The int32 tokens of `text`, or its first `most`, with no special tokens."""
    pieces, count = [], 0
    for piece in _pieces(text, tokenizer):
        pieces.append(np.array(piece, np.int32))
        count += len(piece)
        if most and count >= most:
            break
    return np.concatenate(pieces)[:most]


def _pieces(text: str, tokenizer: Tokenizer) -> Iterator[list[int]]:
    """The tokens that the whole text would give, without the memory that tokenising it at once takes.

    A cut is made only where no token crosses it. A piece is tokenised after the margin before it, since
    some tokenizers treat the start of a text differently.
    """
    start = repeated = 0
    end = _PIECE_CHARACTERS
    while word := _WORD_END.search(text, end):
        cut = word.end()
        before = tokenizer.encode(text[cut - _MARGIN : cut])
        if tokenizer.encode(text[cut - _MARGIN : cut + _MARGIN])[: len(before)] == before:
            yield tokenizer.encode(text[start:cut])[repeated:]
            start, repeated, end = cut - _MARGIN, len(before), cut + _PIECE_CHARACTERS
        else:
            end = cut + _MARGIN
    yield tokenizer.encode(text[start:])[repeated:]
