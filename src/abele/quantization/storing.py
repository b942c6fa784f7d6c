"""From rounded matrices to the folder of a quantised model."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from abele.checkpoints.checkpoint import Checkpoint
from abele.errors import AbeleError
from abele.weights import saved
from abele.weights.formats import Format, Parts
from abele.weights.matrix import Layout
from abele.weights.spec import WeightSpec

# The name of a saved array, and its next rows.
Block = tuple[str, np.ndarray]


def save(
    model: Checkpoint,
    folder: Path,
    formats: Mapping[str, Format],
    matrices: Iterable[Block],
    record: Mapping[str, Any],
) -> None:
    """Make `folder` from the blocks of the `matrices`. Norms and biases are copied."""
    weights = model.architecture.weights
    layouts = {name: Layout.whole(stored_as, weights[name].shape) for name, stored_as in formats.items()}

    def blocks() -> Iterator[Block]:
        yield from matrices
        yield from ((name, model.weights.vector(s)) for name, s in weights.items() if not s.is_matrix)

    saved.save(folder, weights, layouts, blocks(), model.files, {"source": model.name, **record})


def save_by_rows(
    model: Checkpoint,
    folder: Path,
    formats: Mapping[str, Format],
    encode: Callable[[Format, np.ndarray], Parts],
    record: Mapping[str, Any],
    report: Callable[[float], None],
) -> None:
    """`save`, where `encode` needs only some rows of a matrix. `report` is given the part done."""

    def blocks() -> Iterator[Block]:
        done, total = 0, model.architecture.weight_count
        for name, stored_as in formats.items():
            spec = model.architecture.weights[name]
            report(done / total)
            done += spec.size
            with naming(spec):
                for rows in model.weights.blocks(spec):
                    yield from named_parts(spec, stored_as, encode(stored_as, rows))

    save(model, folder, formats, blocks(), record)


def named_parts(spec: WeightSpec, stored_as: Format, parts: Parts) -> Iterator[Block]:
    names = Layout.whole(stored_as, spec.shape).part_names(0)
    return ((f"{spec.name}.{name}", part) for name, part in zip(names, parts, strict=True))


@contextlib.contextmanager
def naming(spec: WeightSpec) -> Iterator[None]:
    """Says which of the checkpoint's tensors a `ValueError` is about."""
    try:
        yield
    except ValueError as error:
        names = [piece.name for piece in spec.pieces]
        shown = " and ".join(names) if len(names) <= 3 else f"{names[0]} to {names[-1]}"
        raise AbeleError(f"Cannot quantise {shown}: {error}") from error
