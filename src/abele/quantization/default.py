"""How a float model is quantised when it is first loaded."""

from functools import partial
from pathlib import Path

import numpy as np

from abele._progress import Progress
from abele.checkpoints.checkpoint import Checkpoint
from abele.quantization.allocation import EIGHT_BITS, FOUR_BITS, ladders
from abele.quantization.hessian import Hessian
from abele.quantization.job import LONGEST_SEQUENCE, RECIPE, Job
from abele.quantization.rounding import round_matrix
from abele.quantization.sizes import usual_budget
from abele.quantization.storing import save_by_rows
from abele.weights.formats import Float32, Format, Parts, Quantized
from abele.weights.spec import Kind

__all__ = ["RECIPE", "save"]

_SEQUENCES = 16
# With fewer weights than this, compiling calibration's programs would take most of the first start.
_FEWEST_CALIBRATED = 2**24
_UNCALIBRATED = {
    Kind.TABLE: EIGHT_BITS,
    Kind.PROJECTION: FOUR_BITS,
    Kind.EXPERTS: FOUR_BITS,
    Kind.ROUTER: Float32(),
}


def save(model: Checkpoint, folder: Path, progress: Progress) -> None:
    """Write the new `folder`. Unfinished work is kept beside it."""
    architecture = model.architecture
    if architecture.weight_count < _FEWEST_CALIBRATED:
        formats = {name: _UNCALIBRATED[s.kind] for name, s in architecture.weights.items() if s.is_matrix}
        record = {"method": "range-search", "calibration": None}
        save_by_rows(model, folder, formats, _searched, record, partial(progress, "Quantising"))
        return
    written = _SEQUENCES, min(LONGEST_SEQUENCE, architecture.window_length(None))
    job = Job(model, ladders(model, "abele", None, is_sized=False), usual_budget(model), written)
    job.run(folder, folder.with_name(".unfinished"), progress)


def _searched(stored_as: Format, rows: np.ndarray) -> Parts:
    if not isinstance(stored_as, Quantized):
        return stored_as.encode(rows)
    return stored_as.pack(round_matrix(rows, stored_as, Hessian.identity(rows.shape[1]))[0])
