"""Recording that an IPU would move data through its IO tiles. It changes no result."""

from collections.abc import Iterator
from contextlib import contextmanager

import popxl
from popxl.extend import ops_of


@contextmanager
def hinting_io_tiles(use_io_tiles: bool) -> Iterator[None]:
    """If `use_io_tiles`, mark the ops that a block adds. Any op may still use their results."""
    graph = popxl.gcg()
    start = len(ops_of(graph)) if use_io_tiles else None
    yield
    if start is not None:
        for op in ops_of(graph)[start:]:
            op.hints["use_io_tiles"] = True
