"""The log that `POPART_LOG_LEVEL` and `POPART_LOG_DEST` control."""

import os
import sys

LEVELS = ("TRACE", "DEBUG", "INFO", "WARN", "ERR", "CRITICAL", "OFF")

_chosen_level: str | None = None


def _rank(level: str) -> int:
    if level.upper() not in LEVELS:
        raise ValueError(f"The log level must be one of {', '.join(LEVELS)}, not {level!r}.")
    return LEVELS.index(level.upper())


def set_level(level: str | None) -> None:
    """Override the environment's level, or with None go back to it."""
    global _chosen_level
    _chosen_level = level and LEVELS[_rank(level)]


def log(level: str, message: str) -> None:
    """Write one line, if `level` is enabled. The environment is read each time, as programs set it late."""
    if _rank(level) < _rank(_chosen_level or os.environ.get("POPART_LOG_LEVEL") or "WARN"):
        return
    line = f"popxl {level}: {message}"
    destination = os.environ.get("POPART_LOG_DEST") or "stderr"
    if destination in ("stderr", "stdout"):
        print(line, file=getattr(sys, destination), flush=True)
    else:
        with open(destination, "a", encoding="utf-8") as file:
            print(line, file=file)
