"""`abele quantize`."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import abele
from abele._files import read_text
from abele.checkpoints.names import at_revision
from abele.cli._common import MODEL_HELP, Context, Json, ProgressDisplay, Revision, print_json
from abele.errors import AbeleError


def quantize(
    model: Annotated[str, Argument(help=MODEL_HELP)],
    folder: Annotated[Path, Argument(help="A new or empty folder, or a new file NAME.gguf.")],
    calibration: Annotated[Path | None, Option(help="A text like those that the model will meet.")] = None,
    bits: Annotated[float | None, Option(help="The most bits a weight, on average.")] = None,
    size: Annotated[str | None, Option(help="The most that FOLDER may take, such as 200MB.")] = None,
    format: Annotated[
        str | None, Option(help="abele, or gguf for only GGUF's types.", show_default="by FOLDER's name")
    ] = None,
    group_size: Annotated[int | None, Option(help="Weights that share a scale.", show_default="32")] = None,
    windows: Annotated[int, Option(min=1, help="The most windows of text to use.")] = 32,
    context: Context = None,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Quantise MODEL with care, into a FOLDER that any --model takes."""
    text = None if calibration is None else read_text(calibration)
    is_file = folder.suffix.lower() == ".gguf"
    if is_file and format not in (None, "gguf"):
        raise AbeleError(f"{folder} would be a GGUF file, so its format cannot be {format!r}.")
    if is_file and folder.exists():
        raise AbeleError(f"{folder} already exists. Name a new file.")
    rounded = folder.with_name(f".{folder.name}.rounded") if is_file else folder
    if is_file:
        shutil.rmtree(rounded, ignore_errors=True)
    with ProgressDisplay() as progress:
        report = abele.quantize(
            at_revision(model, revision),
            rounded,
            calibration=text,
            bits=bits,
            size=size,
            format=format or ("gguf" if is_file else "abele"),
            group_size=group_size,
            windows=windows,
            context=context,
            progress=progress,
        )
        if is_file:
            report = replace(report, folder=_exported(rounded, folder, progress))
    if as_json:
        print_json(report)
        return
    print(f"{'Layer':<12}{'MB':>9}{'Error':>9}  Bits")
    for layer in report.layers:
        precisions = ", ".join(f"{role} {count}" for role, count in layer.bits.items())
        print(f"{layer.name:<12}{layer.weight_bytes / 1e6:>9.2f}{layer.error:>9.1%}  {precisions}")
    print(
        f"{report.weight_bytes / 1e6:.1f} MB, {report.bits_per_weight:.2f} bits a weight, in {report.folder}"
    )


def _exported(folder: Path, file: Path, progress: ProgressDisplay) -> str:
    try:
        path = abele.export(folder, file, progress=progress).path
    except AbeleError as error:
        raise AbeleError(f"{error} The quantised model is kept in {folder}.") from error
    shutil.rmtree(folder)
    return path
