"""Settings in a model's JSON files, such as config.json."""

import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

from abele._files import read_json
from abele.errors import AbeleError

T = TypeVar("T")


class Config:
    """Settings that are checked as they are read. `in` and `get` take one that is null as absent."""

    def __init__(self, values: Mapping[str, Any], source: str) -> None:
        self.values, self.source = values, source

    @classmethod
    def read(cls, path: Path) -> Self:
        """The settings in a file."""
        return cls(read_json(path), str(path))

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        """These settings, and `defaults` for those that are left out. A null stays, and turns one off."""
        return Config({**defaults, **self.values}, self.source)

    def with_aliases(self, aliases: Mapping[str, str]) -> "Config":
        """These settings, where a key of `aliases` overrides the setting that it is another name for."""
        renamed = {key: self.values[alias] for alias, key in aliases.items() if alias in self}
        return Config({**self.values, **renamed}, self.source)

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """A setting of type `kind`, which must be positive and finite if it is a number."""
        value = self.values[key] if key in self else default
        if value is None:
            raise AbeleError(f"{self.source} lacks the setting {key}.")
        return self._checked(key, value, kind)

    def optional(self, key: str, kind: type[T]) -> T | None:
        """As `get`, but None if the setting is absent."""
        return self.get(key, kind) if key in self else None

    def whole_number(self, key: str) -> int:
        """An integer that may be zero."""
        return 0 if self.values.get(key) == 0 else self.get(key, int)

    def numbers(self, key: str, length: int) -> list[float]:
        """A list of `length` positive numbers."""
        return [self._checked(f"Each entry of {key}", x, float) for x in self.entries(key, length)]

    def entries(self, key: str, length: int, *supported: Any) -> list[Any]:
        """A list of `length` entries, each of which is one of `supported` if any are given."""
        entries = self.get(key, list)
        if len(entries) != length:
            raise AbeleError(f"{key} in {self.source} must have {length} entries, not {len(entries)}.")
        for entry in entries if supported else ():
            self._require_among(f"an entry of {key}", entry, supported)
        return entries

    def section(self, key: str) -> "Config":
        """The settings nested under `key`."""
        return Config(self.get(key, dict, {}), f"{key} of {self.source}")

    def one_of(self, key: str, *supported: T) -> T:
        """A setting that must be one of `supported`, and is by default the first."""
        value = self.values[key] if key in self else supported[0]
        self._require_among(key, value, supported)
        return value

    def refuse(self, *keys: str) -> None:
        """Require that each of these settings is absent, empty or off."""
        for key in keys:
            if self.values.get(key):
                raise AbeleError(f"{self.source} sets {key} to {self.values[key]!r}, which is not supported.")

    def _require_among(self, label: str, value: Any, supported: tuple[Any, ...]) -> None:
        if value not in supported:
            choices = ", ".join(map(repr, supported))
            raise AbeleError(
                f"{self.source} sets {label} to {value!r}, which is not supported: only {choices}."
            )

    def _checked(self, label: str, value: Any, kind: type[T]) -> T:
        if kind is float and type(value) is int and abs(value) <= sys.float_info.max:
            value = float(value)
        is_number = kind in (int, float)
        if type(value) is not kind or (is_number and not 0 < value < math.inf):  # type: ignore[operator]
            wanted = f"positive {kind.__name__}" if is_number else kind.__name__
            raise AbeleError(f"{label} in {self.source} must be a {wanted}, not {value!r}.")
        return value
