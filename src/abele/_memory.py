"""Reporting a want of memory as an error that the user can put right."""

import contextlib
from collections.abc import Iterator

from abele.errors import AbeleError


class TooLarge(AbeleError, MemoryError):
    """A model, file or request that does not fit in memory."""


@contextlib.contextmanager
def refusing_too_large() -> Iterator[None]:
    """Decorates a public function, so that any `MemoryError` from it is also an `AbeleError`."""
    try:
        yield
    except MemoryError as error:
        raise TooLarge(str(error) or "There is not enough memory.") from error
