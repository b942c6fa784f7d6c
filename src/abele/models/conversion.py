"""Quantising a checkpoint into the saved form."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from abele._progress import Progress
from abele.errors import AbeleError
from abele.models.architecture import Architecture, Formats, role_of
from abele.models.checkpoint import Checkpoint
from abele.models.tokenizer import TOKENIZER_FILES
from abele.quantize import saved
from abele.quantize.formats import fitting

METHOD = "min-max"
_TABLES = ("embedding", "head")


def usual_formats(architecture: Architecture) -> Formats:
    """4 bits for the layers, and 8 for the embedding and the head."""
    return {
        role_of(name): fitting(8 if name in _TABLES else 4, origin.shape[1])
        for name, origin in architecture.origins().items()
        if origin.is_matrix
    }


def convert(
    source: Path, target: Path, architecture: Architecture, formats: Formats, progress: Progress
) -> None:
    """Quantise the model in `source` into the new folder `target`, holding a few rows at a time."""
    origins = architecture.origins()
    checkpoint = Checkpoint(source, origins)

    def blocks() -> Iterator[tuple[str, np.ndarray]]:
        done, total = 0, sum(math.prod(origin.shape) for origin in origins.values())
        for name, origin in origins.items():
            for rows in checkpoint.blocks(name):
                progress("Quantising", done / total)
                done += rows.size
                if not origin.is_matrix:
                    yield name, rows
                    continue
                stored_as = formats[role_of(name)]
                try:
                    encoded = stored_as.encode(rows)
                except ValueError as error:
                    raise AbeleError(f"Cannot quantise {' and '.join(origin.pieces)}: {error}") from error
                yield from zip(
                    (f"{name}.{part}" for part in stored_as.parts(*rows.shape)), encoded, strict=True
                )

    files = [path for name in ("config.json", *TOKENIZER_FILES) if (path := source / name).exists()]
    saved.save(target, formats, architecture.arrays(formats), blocks(), files, {"method": METHOD})
