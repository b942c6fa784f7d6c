"""How a float model is quantised when it is first loaded."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from abele._progress import Progress
from abele.checkpoints.checkpoint import Checkpoint
from abele.errors import AbeleError
from abele.weights import saved
from abele.weights.formats import Float32, Format, Int4, Int8, Parts
from abele.weights.matrix import Layout
from abele.weights.spec import Kind, WeightSpec

# Cached models are made again when this changes.
RECIPE = "min-max"


def usual_format(spec: WeightSpec, group_size: int | None = None) -> Format:
    """4 bits for the layers, in groups of `group_size` if it is given, and 8 bits for the tables."""
    columns = spec.shape[1]
    if spec.kind is Kind.ROUTER:
        return Float32()
    if group_size is not None and (group_size <= 0 or group_size % 4):
        raise AbeleError(f"The group size must be a positive multiple of 4, not {group_size}.")
    if spec.kind is Kind.TABLE or group_size is None:
        kind, largest = (Int8, 32) if spec.kind is Kind.TABLE else (Int4, 64)
        sizes = [size for size in (64, 32, 16, 8, 4) if size <= largest and columns % size == 0]
        return kind(sizes[0]) if sizes else Float32()
    if columns % group_size:
        raise AbeleError(
            f"{spec.pieces[0].name} has {columns} inputs, which cannot be cut into groups of {group_size}."
        )
    return Int4(group_size)


def save(model: Checkpoint, folder: Path, progress: Progress) -> None:
    """Write the new `folder`."""
    formats = {
        name: usual_format(spec) for name, spec in model.architecture.weights.items() if spec.is_matrix
    }

    def encode(spec: WeightSpec) -> Iterator[Parts]:
        return map(formats[spec.name].encode, model.weights.blocks(spec))

    write(model, folder, formats, encode, {"method": RECIPE}, progress)


def write(
    model: Checkpoint,
    folder: Path,
    formats: Mapping[str, Format],
    encode: Callable[[WeightSpec], Iterator[Parts]],
    record: Mapping[str, Any],
    progress: Progress,
) -> None:
    """Write the new `folder`. `encode` gives a matrix in its format, some rows at a time."""
    weights = model.architecture.weights
    layouts = {name: Layout.whole(stored_as, weights[name].shape) for name, stored_as in formats.items()}

    def blocks() -> Iterator[tuple[str, np.ndarray]]:
        done, total = 0, model.architecture.weight_count
        for name, spec in weights.items():
            progress("Quantising", done / total)
            done += spec.size
            if not spec.is_matrix:
                yield name, model.weights.vector(spec)
                continue
            arrays = [f"{name}.{part}" for part in layouts[name].part_names(0)]
            try:
                for parts in encode(spec):
                    yield from zip(arrays, parts, strict=True)
            except ValueError as error:
                raise AbeleError(
                    f"Cannot quantise {' and '.join(p.name for p in spec.pieces)}: {error}"
                ) from error

    saved.save(folder, weights, layouts, blocks(), model.files, {"source": model.name, **record})
