"""`abele.quantize`: rounding with more care than loading takes, to any size."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from abele._files import check_unused
from abele._memory import refusing_too_large
from abele._numbers import integer
from abele._progress import Progress, silent
from abele.architectures.architecture import Architecture
from abele.checkpoints.names import without_adapter
from abele.checkpoints.opening import open_float
from abele.errors import AbeleError
from abele.quantization.allocation import ladders
from abele.quantization.job import LONGEST_SEQUENCE, METHOD, Job
from abele.quantization.sizes import ordered_budget, usual_budget
from abele.text.windows import cut_windows
from abele.weights.formats import Format

# Beside a user's text, the model writes up to this many tokens, so that other domains do not suffer.
_MOST_ADDED_TOKENS = 8192


@dataclass(frozen=True)
class LayerReport:
    """The size of a layer or a table, and the mean relative error of its matrices' outputs on the text.

    `bits` has those of the codes of each matrix, by its role.
    """

    name: str
    weight_bytes: int
    error: float
    bits: dict[str, int]


@dataclass(frozen=True)
class QuantizationReport:
    """What `abele.quantize` made. `method` is "gptq"."""

    folder: str
    method: str
    weight_bytes: int
    bits_per_weight: float
    layers: list[LayerReport]


@refusing_too_large()
def quantize(
    model: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    calibration: str | None = None,
    bits: float | None = None,
    size: int | str | None = None,
    format: str = "abele",
    group_size: int | None = None,
    windows: int = 32,
    context: int | None = None,
    progress: Progress = silent,
) -> QuantizationReport:
    """Quantise a model into a new folder that `abele.load` opens, holding one float layer at a time.

    Each matrix gets the precision that its measured sensitivity earns. By default the result is no larger
    than llama.cpp's Q4_0 file. If the work is interrupted, the same call goes on from where it stopped.

    Args:
        model: A folder, or else a name on the hub.
        folder: Must be empty or absent. It appears whole, or not at all.
        calibration: A text like those that the model will meet. It joins one that the model writes itself.
        bits: The most bits a weight, on average and with their scales.
        size: The most that the folder may take: bytes, or a text such as "200MB".
        format: "gguf" rounds only to types that a GGUF file can hold.
        group_size: How many weights share a scale. Without `bits` or `size`, it gives every layer 4 bits
            with a float16 scale and offset, and the tables 8 bits.
        windows: The most windows of text to use.
        context: The tokens in a window; by default 512, or the model's context if that is less.
        progress: As for `abele.load`.
    """
    target = Path(os.path.expanduser(folder)).resolve()
    check_unused(target)
    if (windows := integer(windows, "windows")) < 1:
        raise AbeleError(f"At least one window is needed, not {windows}.")
    checkpoint = open_float(without_adapter(model), progress)
    architecture, is_sized = checkpoint.architecture, bits is not None or size is not None
    group_size = None if group_size is None else integer(group_size, "group_size")
    choices = ladders(checkpoint, format, group_size, is_sized)
    budget = ordered_budget(checkpoint, choices, bits, size) if is_sized else usual_budget(checkpoint)

    context = architecture.window_length(None if context is None else integer(context, "context"))
    length, tokens = min(context, LONGEST_SEQUENCE), windows * context
    if calibration is None:
        job = Job(checkpoint, choices, budget, (tokens // length, length))
    else:
        given = cut_windows(calibration, checkpoint.tokenizer, context, windows)
        architecture.check_tokens([given.max()], "text")
        digest = hashlib.sha256(calibration.encode(errors="replace")).hexdigest()
        details = {"text_sha256": digest, "windows": len(given), "context": context}
        written = max(1, min(tokens // 2, _MOST_ADDED_TOKENS) // length), length
        job = Job(checkpoint, choices, budget, written, list(given), details)
    try:
        formats, errors = job.run(target, target.with_name(f".{target.name}.unfinished"), progress)
    except OSError as error:
        raise AbeleError(f"Cannot write {target}: {error}.") from error
    return _report(target, architecture, formats, errors)


def _report(
    folder: Path, architecture: Architecture, formats: Mapping[str, Format], errors: Mapping[str, float]
) -> QuantizationReport:
    sizes: dict[str, int] = defaultdict(int)
    matrices: dict[str, dict[str, str]] = defaultdict(dict)
    for name, spec in architecture.weights.items():
        stage = spec.role.partition(".")[0] if spec.layer is None else f"layers.{spec.layer}"
        sizes[stage] += formats[name].nbytes(*spec.shape) if spec.is_matrix else 4 * spec.size
        if spec.is_matrix:
            matrices[stage][spec.role] = name
    layers = [
        LayerReport(
            stage,
            sizes[stage],
            float(np.mean([errors[name] for name in names.values()])),
            {role: formats[name].bits for role, name in names.items()},
        )
        # The head comes last, as it does in the model.
        for stage, names in sorted(matrices.items(), key=lambda item: item[0] == "head")
    ]
    total = sum(sizes.values())
    return QuantizationReport(str(folder), METHOD, total, 8 * total / architecture.weight_count, layers)
