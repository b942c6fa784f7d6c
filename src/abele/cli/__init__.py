"""The `abele` command."""

import sys

import typer

from abele._memory import refusing_too_large
from abele.cli.devices import devices
from abele.cli.evaluate import evaluate
from abele.cli.finetune import finetune
from abele.cli.generate import generate
from abele.cli.inspect import inspect
from abele.cli.quantize import quantize
from abele.cli.run import run
from abele.errors import AbeleError

app = typer.Typer(
    help="Run language models with 4-bit weights, and inspect PopXL programs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for verb in (generate, quantize, evaluate, finetune, inspect, devices):
    app.command()(verb)
# What follows the script is its own, even if it looks like one of our options.
app.command(context_settings={"allow_interspersed_args": False})(run)


def main() -> None:
    """Run the command. What a user can put right ends it with one message and status 1."""
    try:
        with refusing_too_large():
            app(prog_name="abele")
    except AbeleError as error:
        sys.exit(f"abele: {error}")
