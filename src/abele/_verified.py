"""Remembering which large files have matched their checksums, so that a start need not read them through."""

import contextlib
import os
import time
from collections.abc import Callable

from abele._files import cache_folder

_SMALLEST_REMEMBERED = 2**24
# A file system's clock may tick this slowly, and a write within the same tick would go unseen.
_SETTLED_NS = 2 * 10**9


def verified_once(status: os.stat_result, verify: Callable[[], None]) -> None:
    """Call `verify`, unless it has passed for the file with this `status`, which any write changes."""
    mark = cache_folder() / "verified" / f"{status.st_dev}-{status.st_ino}"
    state = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}".encode()
    with contextlib.suppress(OSError):
        if mark.read_bytes() == state:
            return
    is_settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NS
    verify()
    if is_settled and status.st_size >= _SMALLEST_REMEMBERED:
        with contextlib.suppress(OSError):
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.write_bytes(state)
