"""How long work says where it is."""

from collections.abc import Callable
from typing import TypeAlias

# Given the name of a stage, and the fraction of it that is done if that is known.
Progress: TypeAlias = Callable[[str, float | None], None]


def silent(stage: str, done: float | None) -> None:
    """Report nothing."""
