"""Quantising a checkpoint into the saved form."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from abele._progress import Progress
from abele.errors import AbeleError
from abele.models.architecture import Architecture, Formats, layer_of, role_of
from abele.models.checkpoint import Checkpoint
from abele.quantization import saved
from abele.text.tokenizer import TOKENIZER_FILES
from abele.weights.formats import Float32, Format, Int4, Int8

# The next rows of each part of a matrix.
Parts: TypeAlias = tuple[np.ndarray, ...]


def fitting(bits: int, columns: int) -> Format:
    """The usual format of this many bits, with smaller groups, or as floats, if `columns` needs that."""
    kind, largest = (Int4, 64) if bits == 4 else (Int8, 32)
    sizes = [size for size in (64, 32, 16, 8, 4) if size <= largest and columns % size == 0]
    return kind(sizes[0]) if sizes else Float32()


def usual_formats(architecture: Architecture, group_size: int | None = None) -> Formats:
    """4 bits for the layers, in groups of `group_size` if it is given, and 8 bits for the tables."""
    if group_size is not None and (group_size <= 0 or group_size % 4):
        raise AbeleError(f"The group size must be a positive multiple of 4, not {group_size}.")
    formats = {}
    for name, origin in architecture.matrices().items():
        columns, is_table = origin.shape[1], layer_of(name) == name
        if is_table or group_size is None:
            formats[role_of(name)] = fitting(8 if is_table else 4, columns)
        elif columns % group_size:
            piece = next(iter(origin.pieces))
            raise AbeleError(
                f"{piece} has {columns} inputs, which cannot be cut into groups of {group_size}."
            )
        else:
            formats[role_of(name)] = Int4(group_size)
    return formats


@dataclass
class Conversion:
    """Min/max rounding of `checkpoint` to `formats`, a few rows at a time."""

    checkpoint: Checkpoint
    formats: Formats
    progress: Progress

    METHOD = "min-max"

    def encode(self, name: str) -> Iterator[Parts]:
        """A matrix in its format. Matrices are asked for once each, in the order of the model."""
        return map(self.formats[role_of(name)].encode, self.checkpoint.blocks(name))

    def save(self, target: Path, details: Mapping[str, Any] | None = None) -> None:
        """Write the new folder `target`, whose manifest records the method and its `details`."""
        specs = self.checkpoint.architecture.arrays(self.formats)
        files = [self.checkpoint.folder / name for name in ("config.json", *TOKENIZER_FILES)]
        record = {"method": self.METHOD, **(details or {})}
        saved.save(target, self.formats, specs, self._blocks(), filter(Path.exists, files), record)

    def _blocks(self) -> Iterator[tuple[str, np.ndarray]]:
        architecture = self.checkpoint.architecture
        done = 0
        for name, origin in architecture.weights.items():
            self.progress("Quantising", done / architecture.weight_count)
            done += math.prod(origin.shape)
            if not origin.is_matrix:
                yield name, self.checkpoint.array(name)
                continue
            arrays = [f"{name}.{part}" for part in self.formats[role_of(name)].parts(*origin.shape)]
            try:
                for parts in self.encode(name):
                    yield from zip(arrays, parts, strict=True)
            except ValueError as error:
                raise AbeleError(f"Cannot quantise {' and '.join(origin.pieces)}: {error}") from error
