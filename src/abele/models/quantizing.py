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
from abele.errors import AbeleError
from abele.models.architecture import layer_of, role_of
from abele.models.calibration import Calibration
from abele.models.conversion import Conversion, Parts, usual_formats
from abele.models.loading import lasting_name, open_checkpoint
from abele.quantization.gptq import compensated
from abele.quantization.ranges import search_levels
from abele.text.tokenizer import Tokenizer
from abele.text.windows import cut_windows
from abele.weights.formats import Codes, Int4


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


@dataclass
class _RangeSearch(Conversion):
    # The relative error of each matrix, by its layer.
    errors: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list), kw_only=True)

    METHOD = "range-search"

    def encode(self, name: str) -> Iterator[Parts]:
        stored_as, lost, total = self.formats[role_of(name)], 0.0, 0.0
        for rows in self.checkpoint.blocks(name):
            if isinstance(stored_as, Int4):
                groups = rows.reshape(len(rows), -1, stored_as.group_size)
                levels = search_levels(groups, np.ones(groups.shape[1:]))
                parts = stored_as.pack(
                    Codes(levels.codes(groups).reshape(rows.shape), *(v[..., 0] for v in levels))
                )
            else:
                parts = stored_as.encode(rows)
            lost, total = (
                lost + np.square(stored_as.restore(parts, rows.shape) - rows).sum(),
                total + np.square(rows).sum(),
            )
            yield parts
        self._note_error(name, lost, total)

    def _note_error(self, name: str, lost: float, total: float) -> None:
        self.errors[layer_of(name)].append(math.sqrt(max(0, lost) / total) if total else 0.0)


@dataclass
class _Gptq(_RangeSearch):
    calibration: Calibration
    _moments: dict[str, np.ndarray] = field(default_factory=dict)
    _rounded: dict[str, np.ndarray] = field(default_factory=dict)

    METHOD = "gptq"

    def encode(self, name: str) -> Iterator[Parts]:
        if layer_of(name) == name:
            yield from super().encode(name)
            return
        if not self._moments:
            if self._rounded:
                self.calibration.advance(self._rounded)
            self._moments = self.calibration.moments()
        role, weight = role_of(name), self.checkpoint.array(name)
        stored_as, moments = self.formats[role], self._moments.pop(role)
        if isinstance(stored_as, Int4):
            codes, levels = compensated(weight, moments, stored_as.group_size)
            parts = stored_as.pack(Codes(codes.reshape(weight.shape), *(v[..., 0] for v in levels)))
        else:
            parts = stored_as.encode(weight)
        self._rounded[role] = stored_as.restore(parts, weight.shape)
        self._note_error(name, *(np.vdot(m @ moments, m) for m in (self._rounded[role] - weight, weight)))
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
    checkpoint = open_checkpoint(os.fspath(model), progress)
    architecture = checkpoint.architecture
    formats = usual_formats(architecture, group_size)
    conversion, details = _RangeSearch(checkpoint, formats, progress), None
    if calibration is not None:
        length = architecture.window_length(context)
        tokens = cut_windows(calibration, Tokenizer.from_folder(checkpoint.folder), length, windows)
        architecture.check_tokens([tokens.max()], "text")
        progress("Compiling", None)
        conversion = _Gptq(checkpoint, formats, progress, Calibration(checkpoint.network(), tokens))
        digest = hashlib.sha256(calibration.encode(errors="replace")).hexdigest()
        details = {"text_sha256": digest, "windows": len(tokens), "context": tokens.shape[1]}
    try:
        conversion.save(target, {"source": lasting_name(os.fspath(model)), "calibration": details})
    except OSError as error:
        raise AbeleError(f"Cannot write {target}: {error}.") from error

    sizes: dict[str, int] = defaultdict(int)
    for name, spec in architecture.arrays(formats).items():
        sizes[layer_of(name)] += spec.nbytes
    layers = [LayerReport(name, sizes[name], float(np.mean(e))) for name, e in conversion.errors.items()]
    total = sum(sizes.values())
    return QuantizationReport(
        str(target), conversion.METHOD, total, 8 * total / architecture.weight_count, layers
    )
