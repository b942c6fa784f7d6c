"""`abele evaluate`."""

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
    compare: Annotated[bool, Option("--compare", help="Compare with the unquantised model.")] = False,
    original: Annotated[str | None, Option(help="The unquantised model to compare with.")] = None,
    quantize: _common.Quantize = True,
    int8_activations: _common.Int8Activations = True,
    as_json: _common.Json = False,
) -> None:
    """Report a model's size, its perplexity on TEXT_FILE, and how far it is from the float model."""
    checked_kernel()
    text = read_text(text_file)
    model, folder = resolve(model, adapter, revision)
    adapter = folder.folder if folder else None
    with ProgressDisplay() as progress:
        judged = abele.load(
            model, adapter=adapter, quantize=quantize, int8_activations=int8_activations, progress=progress
        )
        reference = None
        if compare or original:
            name = original or original_of(model)
            reference = abele.load(name, adapter=adapter, quantize=False, progress=progress)
        ours = judged.evaluate(text, context=context, windows=windows, reference=reference)
    if as_json:
        print_json(ours)
        return
    for label, result in (("Perplexity", ours), ("Unquantised", ours.unquantised)):
        if result:
            size = f"{result.bits_per_weight:.2f} bits a weight ({result.weight_bytes / 1e6:.1f} MB)"
            print(f"{label}: {result.perplexity:.3f} at {size}")
    if reference:
        print(f"KL divergence: mean {ours.kl_divergence:.4f}, 99th percentile {ours.kl_divergence_p99:.4f}")
        print(f"Top token agrees: {ours.top_token_agreement:.1%}")
    print(f"Windows: {ours.windows} of {ours.context} tokens")
