"""Run-time prints that the environment variable `MODEL_LOG_LEVEL` switches on."""

import os
from typing import Any

import popxl
from popxl import ops

__all__ = ["print_tensor", "print_text"]

_LEVELS = ("TRACE", "DEBUG", "INFO", "WARN")
_THRESHOLD = os.environ.get("MODEL_LOG_LEVEL") or "INFO"


def _severity(level: str, source: str) -> int:
    if level.upper() not in _LEVELS:
        raise ValueError(f"{source} must be one of {', '.join(_LEVELS)}, not {level!r}.")
    return _LEVELS.index(level.upper())


def _is_enabled(level: str) -> bool:
    return _severity(level, "level") >= _severity(_THRESHOLD, "MODEL_LOG_LEVEL")


def print_tensor(t: popxl.Tensor, *args: Any, level: str = "DEBUG", **kwargs: Any) -> popxl.Tensor:
    """`popxl.ops.print_tensor` if `level` is at least `MODEL_LOG_LEVEL`; otherwise `t` itself."""
    return ops.print_tensor(t, *args, **kwargs) if _is_enabled(level) else t


def print_text(text: str, num: Any = None, level: str = "DEBUG") -> None:
    """Print `text` at run time if `level` is at least `MODEL_LOG_LEVEL`, with a number, array or tensor."""
    if _is_enabled(level):
        shown = num if isinstance(num, popxl.Tensor) else popxl.constant([] if num is None else num)
        ops.print_tensor(shown, title=text)
