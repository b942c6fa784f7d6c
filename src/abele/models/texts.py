"""Cutting a text into the windows of tokens that judge or calibrate a model."""

import numpy as np

from abele.errors import AbeleError
from abele.models.architecture import Architecture
from abele.models.tokenizer import Tokenizer

_PIECE_CHARACTERS = 2**20


def cut_windows(
    text: str, tokenizer: Tokenizer, architecture: Architecture, length: int | None, most: int | None
) -> np.ndarray:
    """Int32 `(count, length)`: up to `most` whole, consecutive windows of `text`, with no special tokens."""
    length = architecture.window_length(length)
    if most is not None and most < 1:
        raise AbeleError(f"At least one window is needed, not {most}.")
    tokens = tokenizer.encode(text) if most is None else _first_tokens(text, tokenizer, most * length)
    if len(tokens) < length:
        raise AbeleError(f"There is too little text: {len(tokens)} tokens, where one window needs {length}.")
    architecture.check_tokens(tokens, "text")
    return np.array(tokens[: len(tokens) // length * length], np.int32).reshape(-1, length)


def _first_tokens(text: str, tokenizer: Tokenizer, count: int) -> list[int]:
    """The first `count` tokens, without the time and memory of tokenising all of a long text."""
    end = _PIECE_CHARACTERS
    # Twice the count keeps the cut far from the tokens that are used.
    while len(tokens := tokenizer.encode(text[:end])) < 2 * count and end < len(text):
        end *= 2
    return tokens[:count]
