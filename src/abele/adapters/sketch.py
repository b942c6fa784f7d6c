"""A sample of a model's weights, by which it is recognised after it has been moved or quantised."""

import json
import zlib
from dataclasses import dataclass
from typing import Self

import numpy as np

from abele.checkpoints.checkpoint import Checkpoint
from abele.weights.spec import Kind

_MATRICES, _VALUES = 24, 64
# No way of quantising changes the last norm, whereas AWQ folds its scales into the others.
_NORM = "norm.weight"
# Enough for rounding to 16 bits.
_ROUNDING = 0.005
# Quantising and scaling leave nearly all signs alone, and unrelated weights differ in half of them.
_MOST_FLIPPED = 0.2


@dataclass(frozen=True)
class Sketch:
    """The first `values` of the last norm, and of matrices from all depths: exact, or quantised."""

    values: dict[str, np.ndarray]
    is_exact: bool

    @classmethod
    def of(cls, model: Checkpoint) -> Self:
        weights, values = model.architecture.weights, {}
        names = sorted(name for name, spec in weights.items() if spec.kind is Kind.PROJECTION)
        for name in (_NORM, *np.take(names, np.linspace(0, len(names) - 1, _MATRICES).astype(int)).tolist()):
            spec = weights[name]
            row = model.weights.rows(spec, 0, 1)[0] if spec.is_matrix else model.weights.vector(spec)
            values[name] = row[:_VALUES]
        return cls(values, not model.weights.is_quantised)

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Anything else is a `ValueError`."""
        try:
            record = json.loads(text)
            if record.pop("crc32") != _crc32(record):
                raise ValueError("it does not match its checksum")
            return cls(
                {name: np.float32(row).ravel() for name, row in record["values"].items()},
                bool(record["exact"]),
            )
        except (TypeError, AttributeError, KeyError) as error:
            raise ValueError(repr(error)) from error

    def to_json(self) -> str:
        values = {name: [float(f"{x:.5g}") for x in row] for name, row in self.values.items()}
        record = {"exact": self.is_exact, "values": values}
        return json.dumps(record | {"crc32": _crc32(record)})

    def matches(self, other: "Sketch") -> bool:
        shapes = ({name: row.shape for name, row in sketch.values.items()} for sketch in (self, other))
        if next(shapes) != next(shapes):
            return False
        pairs = {name: (row, other.values[name]) for name, row in self.values.items()}
        close = pairs.values() if self.is_exact and other.is_exact else [pairs[_NORM]]
        flipped = np.mean(np.concatenate([ours * theirs < 0 for ours, theirs in pairs.values()]))
        return flipped < _MOST_FLIPPED and all(
            np.linalg.norm(a - b) <= _ROUNDING * np.linalg.norm(b) for a, b in close
        )


def _crc32(record: object) -> int:
    return zlib.crc32(json.dumps(record).encode())
