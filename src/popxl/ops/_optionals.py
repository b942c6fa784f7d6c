"""Boxes for a value that may be absent, as programs pass them to custom ops."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class _Optional:
    value: Any = None

    def __bool__(self) -> bool:
        return self.value is not None


class OptionalFloat(_Optional):
    """A float, or nothing."""


class OptionalInt(_Optional):
    """An int, or nothing."""


class OptionalDataType(_Optional):
    """A dtype, or nothing."""


class OptionalInt64Vector(_Optional):
    """A list of ints, or nothing."""
