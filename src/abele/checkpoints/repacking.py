"""Saving what another tool quantised, with the same codes, in the layout that the kernels read in place."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from abele._progress import Progress
from abele.checkpoints.checkpoint import Checkpoint
from abele.weights import saved


def save_repacked(model: Checkpoint, folder: Path, progress: Progress) -> None:
    """Write the new `folder`, holding one matrix at a time."""
    weights, total = model.architecture.weights, model.architecture.weight_count
    layouts = {name: model.weights.layout(spec) for name, spec in weights.items() if spec.is_matrix}

    def blocks() -> Iterator[tuple[str, np.ndarray]]:
        done = 0
        for spec in weights.values():
            progress("Repacking", done / total)
            done += spec.size
            yield from model.weights.arrays(spec).items()

    saved.save(folder, weights, layouts, blocks(), model.files, {"method": "repacked", "source": model.name})
