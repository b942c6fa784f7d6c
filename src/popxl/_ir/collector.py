"""Keeping Python's garbage collector out of work that makes many objects and frees few."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_WORTH_A_FULL_COLLECTION = 500_000


@contextmanager
def collector_paused() -> Iterator[None]:
    """The collector would walk all the ops made so far, again and again, and find none to free."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            # Left alone, it would walk these once for each of its generations.
            if gc.get_count()[0] > _WORTH_A_FULL_COLLECTION:
                gc.collect()
            gc.enable()
