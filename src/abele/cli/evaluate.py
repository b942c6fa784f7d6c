"""`abele evaluate`."""

import dataclasses
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import abele
from abele._files import read_text
from abele.checkpoints.opening import original_of
from abele.cli import _common
from abele.cli._common import ProgressDisplay, checked_kernel, print_json
from abele.loading import resolve


def evaluate(
    text_file: Annotated[Path, Argument(help="A UTF-8 text.")],
    model: _common.Model = None,
    revision: _common.Revision = None,
    adapter: _common.Adapter = None,
    context: _common.Context = None,
    windows: Annotated[int | None, Option(min=1, help="The most windows to use.", show_default="all")] = None,
    compare: Annotated[bool, Option("--compare", help="Also judge the unquantised model.")] = False,
    original: Annotated[str | None, Option(help="The unquantised model to compare with.")] = None,
    quantize: _common.Quantize = True,
    int8_activations: _common.Int8Activations = True,
    as_json: _common.Json = False,
) -> None:
    """Report a model's perplexity on TEXT_FILE, and its size."""
    checked_kernel()
    text = read_text(text_file)
    model, _ = resolve(model, adapter, revision)
    with ProgressDisplay() as progress:
        models = [
            abele.load(
                model,
                adapter=adapter,
                quantize=quantize,
                int8_activations=int8_activations,
                progress=progress,
            )
        ]
        if compare or original:
            models.append(
                abele.load(original or original_of(model), adapter=adapter, quantize=False, progress=progress)
            )
        # Each model is dropped once it is judged, to free its memory.
        results = [models.pop(0).evaluate(text, context=context, windows=windows) for _ in range(len(models))]
    ours, *unquantised = results
    if as_json:
        print_json(ours, unquantised=dataclasses.asdict(unquantised[0]) if unquantised else None)
        return
    for label, result in zip(("Perplexity", "Unquantised"), results, strict=False):
        size = f"{result.bits_per_weight:.2f} bits a weight ({result.weight_bytes / 1e6:.1f} MB)"
        print(f"{label}: {result.perplexity:.3f} at {size}")
    print(f"Windows: {ours.windows} of {ours.context} tokens")
