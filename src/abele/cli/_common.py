"""What the verbs share: options, and progress on stderr."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

import typer

from abele.checkpoints.names import DEFAULT_MODEL
from abele.errors import AbeleError
from abele_kernels import kernel_name

if TYPE_CHECKING:
    from rich.progress import Progress

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
MODEL_HELP = "A folder, a GGUF file, or a name on the Hugging Face hub."
Model = Annotated[
    str | None, typer.Option(help=MODEL_HELP, show_default=f"the adapter's, or {DEFAULT_MODEL}")
]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit of a model on the hub.")]
Adapter = Annotated[Path | None, typer.Option(help="A folder with a low-rank adapter in PEFT's format.")]
Quantize = Annotated[bool, typer.Option(help="Run float weights in 4 bits, or else as they are.")]
Dtype = Annotated[
    str | None,
    typer.Option(
        help="With --no-quantize: float32, float16 or bfloat16.", show_default="as stored; 16 bits on a GPU"
    ),
]
Int8Activations = Annotated[bool, typer.Option(help="Round the inputs of layers to 8 bits, which is faster.")]
Context = Annotated[int | None, typer.Option(help="Tokens in each window of the text.", show_default="512")]


def print_json(result: Any, **more: Any) -> None:
    """Print the fields of a dataclass, and `more`, as one line."""
    print(json.dumps(dataclasses.asdict(result) | more), flush=True)


def checked_kernel() -> None:
    """Refuse an `ABELE_KERNEL` that names one that cannot run."""
    try:
        kernel_name(int4_group_sizes=())
    except ValueError as error:
        raise AbeleError(str(error)) from error


class ProgressDisplay:
    """A bar that vanishes when `clear`ed on a terminal, and elsewhere a line for each stage."""

    def __init__(self) -> None:
        self._stage: str | None = None
        self._bar: Progress | None = None

    def __call__(self, stage: str, done: float | None) -> None:
        if stage != self._stage:
            self.clear()
            self._stage = stage
            # The hub's client draws bars of its own.
            if sys.stderr.isatty() and stage != "Downloading":
                self._start_bar(stage, None if done is None else 1)
            else:
                print(f"{stage}...", file=sys.stderr, flush=True)
        if self._bar and done is not None:
            self._bar.update(self._bar.task_ids[0], completed=done)

    def _start_bar(self, stage: str, total: float | None) -> None:
        from rich.console import Console
        from rich.progress import Progress

        self._bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
        self._bar.add_task(stage, total=total)
        self._bar.start()

    def clear(self) -> None:
        """Remove the bar, before anything else is printed."""
        if self._bar:
            self._bar.stop()
        self._stage = self._bar = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.clear()
