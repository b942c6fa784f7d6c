"""The `abele` command."""

import gc
import importlib
import sys
from types import ModuleType
from typing import Any

import typer
from typer.core import TyperGroup

from abele._memory import refusing_too_large
from abele.errors import AbeleError

# A verb is the function of that name in the module of that name, which is imported only when it is used.
_VERBS = {
    "generate": "Reply to a prompt with a language model.",
    "chat": "Hold a conversation with a language model.",
    "serve": "Serve a language model over OpenAI's protocol.",
    "quantize": "Quantise a model with care, into a folder.",
    "evaluate": "Report a model's perplexity on a text, and its size.",
    "finetune": "Train a low-rank adapter over a model's frozen weights.",
    "export": "Write a model for llama.cpp, vLLM or transformers.",
    "run": "Run a PopXL script, in one process or several.",
    "inspect": "Write a page on a PopXL script's graphs, variables, memory and kernels.",
    "devices": "Show the devices, and the kernel in use.",
}


def _imported(name: str) -> ModuleType:
    """Modules stay for good, and looking for garbage among them would take a fifth of the time to start."""
    if name not in sys.modules:
        gc.disable()
        try:
            importlib.import_module(name)
            gc.freeze()
        finally:
            gc.enable()
    return sys.modules[name]


class _Verbs(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if (verb := args[0]) in _VERBS:
            one = typer.Typer(add_completion=False)
            # What follows a script is its own, even if it looks like one of our options.
            define = one.command(verb, context_settings={"allow_interspersed_args": verb != "run"})
            define(getattr(_imported(f"{__name__}.{verb}"), verb))
            self.commands[verb] = typer.main.get_command(one)
        return super().resolve_command(ctx, args)


app = typer.Typer(
    cls=_Verbs,
    help="Run language models with 4-bit weights, and PopXL programs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _verb, _summary in _VERBS.items():
    app.command(_verb, help=_summary)(lambda: None)


def main() -> None:
    """Run the command. What a user can put right ends it with one message and status 1."""
    try:
        with refusing_too_large():
            app(prog_name="abele")
    except AbeleError as error:
        sys.exit(f"abele: {error}")
