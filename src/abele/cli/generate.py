"""`abele generate`."""

import sys
from collections.abc import Callable
from typing import Annotated

from typer import Argument, Option

import abele
from abele._files import read_standard_input
from abele._instances import from_first, is_first, replicas_for_command
from abele.cli import _common
from abele.cli._common import ProgressDisplay, checked_kernel, print_json
from abele.generation.sampling import Sampler
from abele.text.tokenizer import Message


def generate(
    prompt: Annotated[str | None, Argument(help="What to say to the model.", show_default=False)] = None,
    model: _common.Model = None,
    revision: _common.Revision = None,
    adapter: _common.Adapter = None,
    max_tokens: Annotated[int, Option(min=1, help="The most tokens to generate.")] = 256,
    temperature: Annotated[float, Option(help="0 always takes the likeliest token.")] = 0.7,
    top_p: Annotated[float, Option(help="Draw from the likeliest tokens that total this.")] = 1.0,
    seed: Annotated[int | None, Option(help="Makes the reply repeatable.")] = None,
    quantize: _common.Quantize = True,
    int8_activations: _common.Int8Activations = True,
    replicas: Annotated[int | None, Option(help="Parts to cut each layer into.", show_default="1")] = None,
    as_json: _common.Json = False,
) -> None:
    """Reply to PROMPT with a language model, which is quantised to 4 bits on first use.

    With no PROMPT, reply to what is piped in, or chat in a terminal.
    """
    # Bad settings are refused before a download starts.
    checked_kernel()
    Sampler(temperature, top_p, seed)
    replicas = replicas_for_command(replicas)
    if prompt == "-" or (prompt is None and not from_first(sys.stdin.isatty)):
        prompt = from_first(read_standard_input).rstrip("\n")
    if prompt is not None and not prompt.strip():
        raise abele.AbeleError("The prompt is empty.")

    with ProgressDisplay() as progress:
        loaded = abele.load(
            model,
            revision=revision,
            adapter=adapter,
            quantize=quantize,
            int8_activations=int8_activations,
            replicas=replicas,
            progress=progress,
        )

        def show(text: str) -> None:
            progress.clear()
            if not as_json and is_first():
                print(text, end="", flush=True)

        def answer(messages: list[Message]) -> str:
            reply = loaded.generate(
                messages, max_tokens=max_tokens, temperature=temperature, top_p=top_p, seed=seed, on_text=show
            )
            progress.clear()
            if is_first():
                (print_json if as_json else _print_speed)(reply)
            return reply.text

        if prompt is None:
            progress.clear()
            _chat(answer)
        else:
            answer([{"role": "user", "content": prompt}])


def _print_speed(reply: abele.Generation) -> None:
    print(flush=True)
    decoding = f"{reply.tokens} tokens at {reply.tokens_per_second:.1f} a second"
    prompt = f"prompt of {reply.prompt_tokens} at {reply.prompt_tokens_per_second:.0f} a second"
    print(f"[{decoding}; {prompt}; {reply.kernel}]", file=sys.stderr)


def _read_line() -> str:
    try:
        return input("> ").strip()
    except EOFError:
        return "/exit"


def _chat(answer: Callable[[list[Message]], str]) -> None:
    if is_first():
        print(
            "Type a message. /clear forgets the conversation, and /exit or Ctrl-D ends it.", file=sys.stderr
        )
    messages: list[Message] = []
    while True:
        line = from_first(_read_line)
        if line == "/exit":
            return
        if line == "/clear":
            messages = []
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*asked, {"role": "assistant", "content": answer(asked)}]
            except abele.AbeleError as error:
                print(f"abele: {error}", file=sys.stderr)
