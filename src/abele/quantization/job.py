"""The steps of quantising with calibration, each of which is kept when it is done."""

import hashlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from abele._progress import Progress
from abele.checkpoints import cache
from abele.checkpoints.checkpoint import Checkpoint
from abele.checkpoints.names import local_path
from abele.quantization import storing
from abele.quantization.allocation import Ladders, allocate
from abele.quantization.calibration import Calibration
from abele.quantization.passes import Passes
from abele.quantization.sensitivity import Sensitivity, measure
from abele.quantization.workspace import Workspace, workspace
from abele.quantization.writing import write_text
from abele.weights import saved
from abele.weights.formats import Format
from popxl.extend import require_memory

METHOD = "gptq"
# Changes with the method, so that cached models are made again and unfinished work is not mixed with new.
RECIPE = "gptq-2"
# Of a sequence that the model writes, and of one that sensitivity is measured on.
LONGEST_SEQUENCE = 256
# Sensitivity is measured on a quarter of the tokens, up to this many. More gave the same choices.
_MOST_MEASURED_TOKENS = 2048


@dataclass(frozen=True)
class Job:
    """Quantising `model`, so that its matrices take formats from `choices` and at most `budget` bytes.

    Attributes:
        written: How many sequences the model writes, and their length.
        given: The windows of the user's text.
        details: What the manifest says about that text.
    """

    model: Checkpoint
    choices: Ladders
    budget: int
    written: tuple[int, int]
    given: Sequence[np.ndarray] = ()
    details: Mapping[str, Any] = field(default_factory=dict)

    def run(
        self, folder: Path, unfinished: Path, progress: Progress
    ) -> tuple[dict[str, Format], dict[str, float]]:
        """Make `folder`, by way of `unfinished`. Gives the format and the error of each matrix."""
        self._require_memory()
        with workspace(unfinished, self._identity()) as work:
            if saved.is_saved(folder):
                raise FileExistsError("another process has made it")
            passes = Passes(self.model.architecture, self.model.weights)
            windows = self._windows(work, partial(progress, "Writing a text to calibrate on"))
            sensitivities = self._sensitivities(
                work, passes, windows, partial(progress, "Measuring sensitivity")
            )
            divergences = {name: found.divergence for name, found in sensitivities.items()}
            formats = allocate(self.choices, divergences, self.budget)
            calibration = Calibration(self.model, passes, windows, sensitivities)
            stages = self._round(work, calibration, formats, partial(progress, "Quantising"))

            details = {**self.details, "written_tokens": self.written[0] * self.written[1]}
            blocks = itertools.chain.from_iterable(map(work.arrays, stages))
            storing.save(self.model, folder, formats, blocks, {"method": METHOD, "calibration": details})
            return formats, {name: error for stage in stages for name, error in work.notes(stage).items()}

    def _windows(self, work: Workspace, report: Callable[[float], None]) -> list[np.ndarray]:
        """The model's and the user's in turn, so that the first few have both."""
        if not work.has("text"):
            work.put("text", {"tokens": write_text(self.model, *self.written, work.folder / "draft", report)})
        pairs = itertools.zip_longest(dict(work.arrays("text"))["tokens"], self.given)
        return [window for pair in pairs for window in pair if window is not None]

    def _sensitivities(
        self, work: Workspace, passes: Passes, windows: Sequence[np.ndarray], report: Callable[[float], None]
    ) -> dict[str, Sensitivity]:
        if not work.has("sensitivity"):
            length = self.written[1]
            count = max(1, min(len(windows) // 4, _MOST_MEASURED_TOKENS // length))
            sample = [window[:length] for window in windows[:count]]
            work.put("sensitivity", {}, measure(self.model, passes, sample, report))
        return {name: Sensitivity(*found) for name, found in work.notes("sensitivity").items()}

    def _round(
        self,
        work: Workspace,
        calibration: Calibration,
        formats: Mapping[str, Format],
        report: Callable[[float], None],
    ) -> list[str]:
        """Gives the names under which `work` has the stages."""
        layers, names = (*range(self.model.architecture.layers), None), []
        for done, layer in enumerate(layers):
            names.append(name := "tables" if layer is None else f"layer-{layer}")
            if not work.has(name):
                report(done / len(layers))
                arrays: dict[str, np.ndarray] = {}
                errors = {}
                for spec, parts, error in calibration.rounded(layer, formats):
                    errors[spec.name] = error
                    arrays.update(storing.named_parts(spec, formats[spec.name], parts))
                work.put(name, arrays, errors)
        return names

    def _identity(self) -> str:
        model = self.model
        files = cache.entry_for(model.name, local_path(model.name), RECIPE)
        settings = files, list(self.choices.values()), self.budget, self.written
        return hashlib.sha256(b"".join([ascii(settings).encode(), *map(bytes, self.given)])).hexdigest()

    def _require_memory(self) -> None:
        """For the hidden states, and a block's weights, one window's inputs and their moments."""
        architecture, (count, length) = self.model.architecture, self.written
        given, longest = sum(map(len, self.given)), max([length, *map(len, self.given)])
        values = (given + count * length) * architecture.width
        for spec in architecture.weights_of(0).values():
            if spec.is_matrix:
                values += spec.shape[1] * (spec.shape[0] + longest + spec.shape[1])
        require_memory(4 * values, f"Calibrating on {given or count * length:,} tokens")
