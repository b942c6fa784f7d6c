"""The log that `POPART_LOG_LEVEL` and `POPART_LOG_DEST` control."""

import os
import sys

LEVELS = ("TRACE", "DEBUG", "INFO", "WARN", "ERR", "CRITICAL", "OFF")

# The level that the program chose, keyed by what the environment said then: the later setting wins.
_chosen: dict[str, str] = {}


def _environment_level() -> str:
    return os.environ.get("POPART_LOG_LEVEL") or "WARN"


def _rank(level: str) -> int:
    if level.upper() not in LEVELS:
        raise ValueError(f"The log level must be one of {', '.join(LEVELS)}, not {level!r}.")
    return LEVELS.index(level.upper())


def set_level(level: str) -> None:
    """Override the environment's level, for as long as that stays the same."""
    _chosen.clear()
    _chosen[_environment_level()] = LEVELS[_rank(level)]


def log(level: str, message: str) -> None:
    """Write one line, if `level` is enabled. The environment is read each time, as programs set it late."""
    threshold = _environment_level()
    if _rank(level) < _rank(_chosen.get(threshold, threshold)):
        return
    line = f"popxl {level}: {message}"
    destination = os.environ.get("POPART_LOG_DEST") or "stderr"
    if destination in ("stderr", "stdout"):
        print(line, file=getattr(sys, destination), flush=True)
    else:
        with open(destination, "a", encoding="utf-8") as file:
            print(line, file=file)
