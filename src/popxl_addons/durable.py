"""Making files and folders appear whole or not at all, even if the power fails."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path


def publish(finished: Path, final: Path) -> None:
    """Rename a file or a folder to `final` once all that it holds is on the disk."""
    for path in (*finished.rglob("*"), finished):
        sync(path)
    finished.rename(final)
    sync(final.parent)


def sync(path: Path) -> None:
    """Wait until a file's data, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        # On macOS that leaves the data in the drive's cache. Not every file system can flush it.
        if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
            with suppress(OSError):
                fcntl.fcntl(descriptor, full_sync)
    finally:
        os.close(descriptor)
