"""Keeping the host copies of trained variables on the disk while the device has their values.

A program can go back to a host copy at any time, but few do, so it need not take memory meanwhile.
"""

import mmap
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np

from popxl._ir.variable import Variable

_SMALLEST_BYTES = 2**20
_WORTH_A_FILE = 2**26


def can_park(variable: Variable) -> bool:
    """Whether its host copy is large, and is memory of ours that the program has not been given."""
    return (
        variable._data.nbytes >= _SMALLEST_BYTES and variable._memmap_arr is None and not variable._is_exposed
    )


@contextmanager
def parking(variables: Iterable[Variable]) -> Iterator[Callable[[Variable], None]]:
    """Yield a function that parks one of `variables`. Any other, or one without room, stays as it is."""
    starts, size = {}, 0
    for variable in variables:
        starts[variable] = size
        size += variable._data.nbytes + -variable._data.nbytes % mmap.PAGESIZE

    def park(variable: Variable) -> None:
        if pages is not None and variable in starts:
            data, start = variable._data, starts[variable]
            with suppress(OSError):
                file.seek(start)
                file.write(data.reshape(-1).view(np.uint8).data)
                file.flush()
                variable._park(np.frombuffer(pages, data.dtype, data.size, start).reshape(data.shape), pages)

    pages = None
    # Closing flushes, so it fails again where a write has failed.
    stack = ExitStack()
    with suppress(OSError):
        if (
            sys.platform == "linux"
            and _WORTH_A_FILE <= size < shutil.disk_usage(tempfile.gettempdir()).free / 2
        ):
            file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            file.truncate(size)
            pages = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
    try:
        yield park
    finally:
        with suppress(OSError):
            stack.close()
