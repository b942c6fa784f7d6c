"""Reading texts and settings, and the folder that Abele caches in."""

import io
import json
import os
import sys
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from abele.errors import AbeleError
from popxl.extend import require_memory


def cache_folder() -> Path:
    """Where quantised models and compiled programs are kept. All of it can be made again."""
    return Path(os.environ.get("ABELE_CACHE_DIR") or user_cache_path("abele")).expanduser()


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file."""
    return parse_json(read_bytes(path), str(path))


def parse_json(data: bytes, name: str) -> dict[str, Any]:
    """The object in the bytes of a JSON file, which errors call `name`."""
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise AbeleError(f"{name} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise AbeleError(f"{name} must hold a JSON object, not a {type(content).__name__}.")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, which is empty if there is no such file."""
    return read_json(path) if path.exists() else {}


def read_text(path: Path) -> str:
    """A UTF-8 file, without a byte order mark and with any line ends as `\\n`."""
    return parse_text(read_bytes(path), str(path))


def parse_text(data: bytes, name: str) -> str:
    """Bytes read as `read_text` reads a file, which errors call `name`."""
    try:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeError as error:
        raise AbeleError(f"{name} is not UTF-8 text: {error}.") from error
    if (place := text.find("\0")) >= 0:
        line = text.count("\n", 0, place) + 1
        raise AbeleError(
            f"{name} is not UTF-8 text: line {line} has a NUL character, as UTF-16 and binary files do."
        )
    return text


def read_bytes(path: Path) -> bytes:
    """All of a file."""
    try:
        # The bytes and the text are held together.
        require_memory(2 * path.stat().st_size, f"Reading {path}")
        return path.read_bytes()
    except OSError as error:
        raise AbeleError(f"Cannot read {path}: {error.strerror}.") from error


def read_standard_input() -> str:
    """All of stdin, read as `read_text` reads a file."""
    with open(sys.stdin.fileno(), "rb", closefd=False) as stream:
        return parse_text(stream.read(), "The input")


def check_version(path: Path, found: object, known: object) -> None:
    """Require that a file in one of Abele's formats has the version that this release reads."""
    if found != known:
        raise AbeleError(
            f"{path} has format version {found!r}, and this Abele reads version {known!r}. Upgrade Abele."
        )


def check_unused(folder: Path) -> None:
    """Require that writing `folder` would replace nothing."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise AbeleError(f"{folder} already holds something. Name a new or empty folder.")
