"""A folder of compiled programs.

A file is a header, the size of a run's temporaries, and XLA's own serialisation of the executable. The
header is `_MAGIC`, the format's version, the program's 32-byte key and a CRC-32 of the rest. The name comes
from the key, which covers Abele's code, so no release has a use for another's files.
"""

import os
import struct
import uuid
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from popxl._logging import log

_MAGIC = b"AbeleXLA"
_VERSION = 2
_HEADER = struct.Struct("<8sI32sI")
_SIZE = struct.Struct("<Q")

Loaded = TypeVar("Loaded")


class CacheEntry:
    """The place of one program in a cache. Nothing that is wrong with the cache is an error."""

    def __init__(self, folder: str | Path, key: bytes) -> None:
        self._key = key
        self._path = Path(folder) / f"{int.from_bytes(key[:8])}.popef"

    def load(self, deserialize: Callable[[bytes], Loaded]) -> tuple[Loaded, int] | None:
        """The stored executable, under whatever name, and the size of its temporaries; or None."""
        keys = {path: _stored_key(path) for path in sorted(self._path.parent.glob("*.popef"))}
        if self._path in keys:
            log("INFO", f"PopEF file inferred to have hash {self._path.stem}, from its name: {self._path}")
            if keys[self._path] not in (self._key, None):
                log("WARN", f"Cache file hash did not match the IR hash, so it is not used: {self._path}")
        for path in sorted((p for p in keys if keys[p] == self._key), key=lambda p: p != self._path):
            try:
                payload = _payload(path)
                executable = deserialize(payload[_SIZE.size :])
            except Exception as error:
                log(
                    "INFO",
                    f"Ignoring cache file because it does not contain a sound program ({error}): {path}",
                )
                continue
            log("INFO", f"Loading serialized PopART executable from {path}")
            return executable, _SIZE.unpack_from(payload)[0]
        return None

    def save(self, executable: bytes, temporary_bytes: int) -> None:
        """Store an executable. Another process sees either all of it or none."""
        # XLA takes longer to work the size out again than to load the executable.
        payload = _SIZE.pack(temporary_bytes) + executable
        partial = self._path.with_suffix(f".{uuid.uuid4().hex}.partial")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            try:
                partial.write_bytes(_HEADER.pack(_MAGIC, _VERSION, self._key, zlib.crc32(payload)) + payload)
                partial.replace(self._path)
            finally:
                partial.unlink(missing_ok=True)
        except OSError as error:
            log("WARN", f"The compiled program could not be saved as {self._path}: {error}")


def _stored_key(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            magic, version, key, _ = _HEADER.unpack(file.read(_HEADER.size))
        if (magic, version) == (_MAGIC, _VERSION):
            return key
    except (OSError, struct.error):
        pass
    log("INFO", f"Ignoring cache file because it does not contain a program in this release's format: {path}")
    return None


def _payload(path: Path) -> bytes:
    # The file is always read through, for its checksum; asking for that only makes it show in the log.
    announce = os.environ.get("POPART_PRELOAD_POPEF") == "full-preload"
    if announce:
        log("DEBUG", f"Performing preload of popef file {path}")
    contents = path.read_bytes()
    if announce:
        log("DEBUG", f"Completed preload of popef file {path}")
    payload = contents[_HEADER.size :]
    if zlib.crc32(payload) != _HEADER.unpack_from(contents)[-1]:
        raise ValueError("its checksum is wrong")
    return payload
