"""Reading texts and settings, and the folder that Abele caches in."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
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
    try:
        with _reading(path):
            content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise AbeleError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise AbeleError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, which is empty if there is no such file."""
    return read_json(path) if path.exists() else {}


def read_text(path: Path) -> str:
    """A UTF-8 file, without a byte order mark and with any line ends as `\\n`."""
    try:
        with _reading(path):
            return path.read_text("utf-8-sig")
    except UnicodeError as error:
        raise AbeleError(f"{path} is not UTF-8 text: {error}.") from error


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        # The bytes and the text are held together.
        require_memory(2 * path.stat().st_size, f"Reading {path}")
        yield
    except OSError as error:
        raise AbeleError(f"Cannot read {path}: {error.strerror}.") from error


def read_standard_input() -> str:
    """All of stdin, read as `read_text` reads a file."""
    try:
        with open(sys.stdin.fileno(), encoding="utf-8-sig", closefd=False) as stream:
            return stream.read()
    except UnicodeError as error:
        raise AbeleError(f"The input is not UTF-8 text: {error}.") from error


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
