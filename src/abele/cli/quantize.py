"""`abele quantize`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import abele
from abele._files import read_text
from abele.checkpoints.names import at_revision
from abele.cli._common import MODEL_HELP, Context, Json, ProgressDisplay, Revision, print_json


def quantize(
    model: Annotated[str, Argument(help=MODEL_HELP)],
    folder: Annotated[Path, Argument(help="A new or empty folder for the result.")],
    calibration: Annotated[Path | None, Option(help="A text like those that the model will meet.")] = None,
    bits: Annotated[float | None, Option(help="The most bits a weight, on average.")] = None,
    size: Annotated[str | None, Option(help="The most that FOLDER may take, such as 200MB.")] = None,
    format: Annotated[str, Option(help="abele, or gguf for only the types that GGUF has.")] = "abele",
    group_size: Annotated[int | None, Option(help="Weights that share a scale.", show_default="32")] = None,
    windows: Annotated[int, Option(min=1, help="The most windows of text to use.")] = 32,
    context: Context = None,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Quantise MODEL with care, into a FOLDER that any --model takes."""
    text = None if calibration is None else read_text(calibration)
    with ProgressDisplay() as progress:
        report = abele.quantize(
            at_revision(model, revision),
            folder,
            calibration=text,
            bits=bits,
            size=size,
            format=format,
            group_size=group_size,
            windows=windows,
            context=context,
            progress=progress,
        )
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
