"""`abele export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import abele
from abele.checkpoints.names import at_revision
from abele.cli._common import MODEL_HELP, Json, ProgressDisplay, Revision, print_json


def export(
    model: Annotated[str, Argument(help=MODEL_HELP)],
    output: Annotated[Path, Argument(help="A new file for GGUF, and otherwise a new or empty folder.")],
    format: Annotated[
        str | None, Option(help="gguf, compressed-tensors or safetensors.", show_default="by OUTPUT's name")
    ] = None,
    adapter: Annotated[Path | None, Option(help="A LoRA adapter to merge into the weights.")] = None,
    dtype: Annotated[
        str | None, Option(help="That of a folder's floats.", show_default="what loses nothing")
    ] = None,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Write MODEL for llama.cpp (gguf), vLLM (compressed-tensors) or transformers (safetensors)."""
    with ProgressDisplay() as progress:
        report = abele.export(
            at_revision(model, revision),
            output,
            format=format,
            adapter=adapter,
            dtype=dtype,
            progress=progress,
        )
    if as_json:
        print_json(report)
        return
    types = ", ".join(f"{count} in {name}" for name, count in report.types.items())
    print(f"{report.size / 1e6:.1f} MB in {report.path}. Matrices: {types}.")
