"""`abele generate`."""

import dataclasses
import json
import sys
from typing import Annotated

from typer import Argument, Option

from abele.cli._common import Json, ProgressDisplay, checked_kernel
from abele.models.loading import DEFAULT_MODEL, load
from abele.models.sampling import Sampler


def generate(
    prompt: Annotated[str, Argument(help="What to say to the model.", show_default=False)],
    model: Annotated[str, Option(help="A folder, or a name on the Hugging Face hub.")] = DEFAULT_MODEL,
    max_tokens: Annotated[int, Option(min=1, help="The most tokens to generate.")] = 256,
    temperature: Annotated[float, Option(help="0 always takes the likeliest token.")] = 0.7,
    top_p: Annotated[float, Option(help="Draw from the likeliest tokens that total this.")] = 1.0,
    seed: Annotated[int | None, Option(help="Makes the reply repeatable.")] = None,
    quantize: Annotated[bool, Option(help="Run in 4 bits, or else in float32.")] = True,
    int8_activations: Annotated[bool, Option(help="Round the inputs of layers to 8 bits: faster.")] = True,
    as_json: Json = False,
) -> None:
    """Reply to PROMPT with a language model, which is quantised to 4 bits on first use."""
    # Bad settings are refused before a download starts.
    checked_kernel()
    Sampler(temperature, top_p, seed)
    with ProgressDisplay() as progress:

        def show(text: str) -> None:
            progress.clear()
            if not as_json:
                print(text, end="", flush=True)

        loaded = load(model, quantize=quantize, int8_activations=int8_activations, progress=progress)
        reply = loaded.generate(
            prompt, max_tokens=max_tokens, temperature=temperature, top_p=top_p, seed=seed, on_text=show
        )
    if as_json:
        print(json.dumps(dataclasses.asdict(reply)))
        return
    print(flush=True)
    print(
        f"[{reply.tokens} tokens at {reply.tokens_per_second:.1f} a second; "
        f"prompt of {reply.prompt_tokens} at {reply.prompt_tokens_per_second:.0f} a second; {reply.kernel}]",
        file=sys.stderr,
    )
