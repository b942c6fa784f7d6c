"""`abele.quantize`: rounding with more care than loading takes."""

import hashlib
import math
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from abele._files import check_unused
from abele._memory import refusing_too_large
from abele._progress import Progress, silent
from abele.checkpoints.checkpoint import Checkpoint
from abele.checkpoints.opening import open_float
from abele.errors import AbeleError
from abele.network.network import Network
from abele.quantization.calibration import Calibration
from abele.quantization.default import usual_format, write
from abele.quantization.gptq import compensated
from abele.quantization.ranges import search_levels
from abele.text.windows import cut_windows
from abele.weights.formats import Codes, Format, Int4, Parts
from abele.weights.spec import WeightSpec


@dataclass(frozen=True)
class LayerReport:
    """The size of a layer or a table, and the mean relative error of its matrices.

    With calibration that is the error of their outputs on the text, and otherwise of their weights.
    """

    name: str
    weight_bytes: int
    error: float


@dataclass(frozen=True)
class QuantizationReport:
    """What `abele.quantize` made. `method` is "gptq" or "range-search"."""

    folder: str
    method: str
    weight_bytes: int
    bits_per_weight: float
    layers: list[LayerReport]


def _stage(spec: WeightSpec) -> str:
    return spec.role.partition(".")[0] if spec.layer is None else f"layers.{spec.layer}"


@dataclass
class _RangeSearch:
    model: Checkpoint
    formats: dict[str, Format]
    # The relative error of each matrix, by its layer.
    errors: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list), kw_only=True)

    METHOD = "range-search"

    def encode(self, spec: WeightSpec) -> Iterator[Parts]:
        stored_as, lost, total = self.formats[spec.name], 0.0, 0.0
        for rows in self.model.weights.blocks(spec):
            if isinstance(stored_as, Int4):
                groups = rows.reshape(len(rows), -1, stored_as.group_size)
                levels = search_levels(groups, np.ones(groups.shape[1:]))
                parts = stored_as.pack(
                    Codes(levels.codes(groups).reshape(rows.shape), *(v[..., 0] for v in levels))
                )
            else:
                parts = stored_as.encode(rows)
            lost += np.square(stored_as.restore(parts, rows.shape) - rows).sum()
            total += np.square(rows).sum()
            yield parts
        self._note_error(spec, lost, total)

    def _note_error(self, spec: WeightSpec, lost: float, total: float) -> None:
        self.errors[_stage(spec)].append(math.sqrt(max(0, lost) / total) if total else 0.0)


@dataclass
class _Gptq(_RangeSearch):
    calibration: Calibration
    _moments: dict[str, np.ndarray] = field(default_factory=dict)
    _rounded: dict[str, np.ndarray] = field(default_factory=dict)

    METHOD = "gptq"

    def encode(self, spec: WeightSpec) -> Iterator[Parts]:
        if spec.layer is None:
            yield from super().encode(spec)
            return
        if not self._moments:
            if self._rounded:
                self.calibration.advance(self._rounded)
            self._moments, self._rounded = self.calibration.moments(), {}
        weight = self.model.weights.floats(spec)
        stored_as, moments = self.formats[spec.name], self._moments.pop(spec.role)
        if isinstance(stored_as, Int4):
            codes, levels = compensated(weight, moments, stored_as.group_size)
            parts = stored_as.pack(Codes(codes.reshape(weight.shape), *(v[..., 0] for v in levels)))
        else:
            parts = stored_as.encode(weight)
        self._rounded[spec.role] = rounded = stored_as.restore(parts, weight.shape)
        self._note_error(spec, *(np.vdot(m @ moments, m) for m in (rounded - weight, weight)))
        yield parts


@refusing_too_large()
def quantize(
    model: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    calibration: str | None = None,
    group_size: int | None = None,
    windows: int = 32,
    context: int | None = None,
    progress: Progress = silent,
) -> QuantizationReport:
    """Quantise a model into a new folder that `abele.load` opens, holding one float layer at a time.

    Args:
        model: A folder, or else a name on the hub.
        folder: Must be empty or absent. It appears whole, or not at all.
        calibration: A text like those that the model will meet. Rounding then keeps each layer's
            outputs close on it, which loses much less than keeping the weights close.
        group_size: How many weights share a range; by default 64, or fewer where a width needs that.
        windows: The most windows of the text to use.
        context: The tokens in a window; by default 512, or the model's context if that is less.
        progress: As for `abele.load`.
    """
    target = Path(os.path.expanduser(folder)).resolve()
    check_unused(target)
    checkpoint = open_float(os.fspath(model), progress)
    architecture = checkpoint.architecture
    formats = {
        name: usual_format(spec, group_size) for name, spec in architecture.weights.items() if spec.is_matrix
    }
    conversion, details = _RangeSearch(checkpoint, formats), None
    if calibration is not None:
        tokens = cut_windows(calibration, checkpoint.tokenizer, architecture.window_length(context), windows)
        architecture.check_tokens([tokens.max()], "text")
        progress("Compiling", None)
        conversion = _Gptq(
            checkpoint, formats, Calibration(Network(architecture, checkpoint.weights), tokens)
        )
        digest = hashlib.sha256(calibration.encode(errors="replace")).hexdigest()
        details = {"text_sha256": digest, "windows": len(tokens), "context": tokens.shape[1]}
    try:
        record = {"method": conversion.METHOD, "calibration": details}
        write(checkpoint, target, formats, conversion.encode, record, progress)
    except OSError as error:
        raise AbeleError(f"Cannot write {target}: {error}.") from error

    sizes: dict[str, int] = defaultdict(int)
    for name, spec in architecture.weights.items():
        sizes[_stage(spec)] += formats[name].nbytes(*spec.shape) if spec.is_matrix else 4 * spec.size
    layers = [LayerReport(name, sizes[name], float(np.mean(e))) for name, e in conversion.errors.items()]
    total = sum(sizes.values())
    return QuantizationReport(
        str(target), conversion.METHOD, total, 8 * total / architecture.weight_count, layers
    )
