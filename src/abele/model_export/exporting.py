"""`abele.export`."""

import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from abele._files import check_unused
from abele._memory import refusing_too_large
from abele._progress import Progress, silent
from abele.checkpoints.opening import open_as_stored
from abele.errors import AbeleError
from abele.loading import adapted, open_quantised, resolve
from abele.model_export.folder import write_folder
from abele.model_export.gguf_file import write_gguf
from abele.model_export.merging import Merged
from popxl_addons.durable import publish

FORMATS = ("gguf", "compressed-tensors", "safetensors")
DTYPES = ("float32", "float16", "bfloat16")


@dataclass(frozen=True)
class ExportReport:
    """What `abele.export` wrote: its `size` in bytes, and how many matrices have each of the `types`."""

    path: str
    format: str
    size: int
    types: dict[str, int]


@refusing_too_large()
def export(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    format: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    dtype: str | None = None,
    progress: Progress = silent,
) -> ExportReport:
    """Write a model for another program, with the same codes wherever the format can hold them.

    Args:
        model: Anything that `abele.load` takes. Float weights are not quantised first.
        output: A new file for GGUF, and otherwise a new or empty folder. It appears whole, or not at all.
        format: "gguf", "compressed-tensors" or "safetensors"; by default "gguf" if `output` ends in ".gguf",
            and otherwise "safetensors", which has float weights.
        adapter: A LoRA adapter to merge. The quantised matrices that it changes are rounded to 8 bits,
            since 4 would lose much of what it learned.
        dtype: That of the floats in a folder; by default the narrowest that loses nothing.
        progress: As for `abele.load`.
    """
    target = Path(os.path.expanduser(output)).absolute()
    format = format or ("gguf" if target.suffix.lower() == ".gguf" else "safetensors")
    if format not in FORMATS:
        raise AbeleError(f"The format must be one of {', '.join(FORMATS)}, not {format!r}.")
    if dtype is not None and (format == "gguf" or dtype not in DTYPES):
        raise AbeleError(
            f"A dtype is for a folder, and is one of {', '.join(DTYPES)}, not {dtype!r} for {format}."
        )
    if format == "gguf" and os.path.lexists(target):
        raise AbeleError(f"{target} already exists. Name a new file.")
    check_unused(target)

    name, folder = resolve(model, adapter)
    checkpoint = open_as_stored(name, progress)
    if checkpoint.weights.is_quantised:
        # Another tool's file is then read from its repacked copy, a few rows at a time.
        checkpoint = open_quantised(name, progress)
    merged = (
        Merged(adapted(checkpoint, folder), folder.adapter_for(checkpoint))
        if folder
        else Merged(checkpoint, None)
    )
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        holder = Path(tempfile.mkdtemp(prefix=f".{target.name}.", dir=target.parent))
        try:
            staged = holder / "model"
            if format == "gguf":
                types = write_gguf(merged, staged, progress)
            else:
                types = write_folder(
                    merged, staged, dtype or merged.exact_dtype, format != "safetensors", progress
                )
            size = sum(path.stat().st_size for path in holder.rglob("*") if path.is_file())
            publish(staged, target)
        finally:
            shutil.rmtree(holder)
    except OSError as error:
        raise AbeleError(f"Cannot write {target}: {error}.") from error
    return ExportReport(str(target), format, size, types)
