"""Reading settings, and the folder that Abele caches in."""

import json
import os
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from abele.errors import AbeleError


def cache_folder() -> Path:
    """Where quantised models and compiled programs are kept. All of it can be made again."""
    return Path(os.environ.get("ABELE_CACHE_DIR") or user_cache_path("abele")).expanduser()


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise AbeleError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise AbeleError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise AbeleError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, which is empty if there is no such file."""
    return read_json(path) if path.exists() else {}
