"""The settings in a model's config.json."""

import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

from abele._files import read_json
from abele.errors import AbeleError

T = TypeVar("T")


class Config:
    """Settings that are checked as they are read. One that is null counts as absent."""

    def __init__(self, values: Mapping[str, Any], source: str) -> None:
        self._values = {key: value for key, value in values.items() if value is not None}
        self.source = source

    @classmethod
    def read(cls, path: Path) -> Self:
        """The settings in a file."""
        return cls(read_json(path), str(path))

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """A setting of type `kind`, which must be positive and finite if it is a number."""
        value = self._values.get(key, default)
        if value is None:
            raise AbeleError(f"{self.source} lacks the setting {key}.")
        if kind is float and type(value) is int and abs(value) <= sys.float_info.max:
            value = float(value)
        is_number = kind in (int, float)
        if type(value) is not kind or (is_number and not 0 < value < math.inf):  # type: ignore[operator]
            wanted = f"positive {kind.__name__}" if is_number else kind.__name__
            raise AbeleError(f"{key} in {self.source} must be a {wanted}, not {value!r}.")
        return value

    def section(self, key: str) -> "Config":
        """The settings nested under `key`."""
        return Config(self.get(key, dict, {}), f"{key} of {self.source}")

    def one_of(self, key: str, *supported: T) -> T:
        """A setting that must be one of `supported`, and is by default the first."""
        value = self._values.get(key, supported[0])
        if value not in supported:
            choices = ", ".join(map(repr, supported))
            raise AbeleError(
                f"{self.source} sets {key} to {value!r}, which is not supported: only {choices}."
            )
        return value
