"""`abele finetune`."""

import statistics
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import abele
from abele._instances import is_first, replicas_for_command
from abele.checkpoints.names import DEFAULT_MODEL, at_revision
from abele.cli import _common
from abele.cli._common import ProgressDisplay, checked_kernel, print_json


def finetune(
    data: Annotated[Path, Argument(help="A UTF-8 text, or chats or pairs in JSON, JSON Lines or CSV.")],
    output: Annotated[Path, Option(help="A new or empty folder for the adapter, or a run to resume.")],
    model: Annotated[str, Option(help=_common.MODEL_HELP)] = DEFAULT_MODEL,
    revision: _common.Revision = None,
    steps: Annotated[int | None, Option(help="Steps in all.", show_default="1 to 3 passes")] = None,
    rank: Annotated[int, Option(help="The rank of each adapted module.")] = 8,
    alpha: Annotated[float | None, Option(help="Scales by alpha / rank.", show_default="2 * rank")] = None,
    learning_rate: Annotated[float, Option(help="Adam's, which is constant.")] = 5e-4,
    context: _common.Context = None,
    batch_size: Annotated[int | None, Option(help="Windows in a step.", show_default="1 a replica")] = None,
    replicas: Annotated[int | None, Option(help="Copies that share each batch.", show_default="1")] = None,
    seed: Annotated[int, Option(help="Decides the first values and the order of the data.")] = 0,
    save_every: Annotated[int, Option(help="Steps between saves.")] = 10,
    low_memory: Annotated[bool, Option("--low-memory", help="Recompute more, which is slower.")] = False,
    int8_activations: _common.Int8Activations = True,
    as_json: _common.Json = False,
) -> None:
    """Train a low-rank adapter on DATA, over the model's frozen 4-bit weights.

    The same command again resumes a run that was interrupted.
    """
    checked_kernel()
    recent: list[float] = []

    def show(step: int, last: int, loss: float) -> None:
        recent.append(loss)
        if step % save_every == 0 or step == last:
            print(f"Step {step} of {last}: training loss {statistics.mean(recent):.3f}", file=sys.stderr)
            recent.clear()

    with ProgressDisplay() as progress:
        report = abele.finetune(
            data,
            model=at_revision(model, revision),
            output=output,
            steps=steps,
            rank=rank,
            alpha=alpha,
            learning_rate=learning_rate,
            context=context,
            batch_size=batch_size,
            replicas=replicas_for_command(replicas),
            seed=seed,
            save_every=save_every,
            low_memory=low_memory,
            int8_activations=int8_activations,
            on_step=show if is_first() else None,
            progress=progress,
        )
    if not is_first():
        return
    if as_json:
        print_json(report)
        return
    print(f"Data: {report.data}")
    resumed = f" (resumed from {report.resumed_from})" if report.resumed_from else ""
    print(
        f"Steps: {report.steps}{resumed}, over {report.training_windows} windows of {report.context} tokens"
    )
    print(f"Training loss: {report.training_loss:.3f}")
    print(f"Held-out loss: {report.initial_held_out_loss:.3f} before, {report.held_out_loss:.3f} after")
    print(f"Adapter: {report.parameters:,} parameters, in {report.folder}")
