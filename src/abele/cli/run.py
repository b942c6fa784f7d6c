"""`abele run`."""

import signal
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from abele._script import report_failure, run_script
from abele.errors import AbeleError
from abele.launcher.schedulers import scheduled_task


def run(
    script: Annotated[str, Argument(help="A Python file, or with -m a module.")],
    arguments: Annotated[list[str] | None, Argument(help="The script's own.", metavar="[ARGS]...")] = None,
    instances: Annotated[int | None, Option(min=1, help="Processes in all.", show_default="1")] = None,
    replicas: Annotated[int | None, Option(min=1, help="Replicas in all.", show_default="1 each")] = None,
    coordinator: Annotated[str | None, Option(help="Where instance 0 listens.", metavar="HOST:PORT")] = None,
    instance: Annotated[int | None, Option(min=0, help="Start only this instance, from 0.")] = None,
    is_module: Annotated[bool, Option("-m", help="SCRIPT names a module, as for `python -m`.")] = False,
) -> None:
    """Run SCRIPT, with Python 3.10's rule for dataclasses, on which Graphcore's applications rely.

    With --instances it runs in several processes, which share the replicas of each Ir("popdist"). Across
    hosts, run this on each with --coordinator and --instance, or under srun or mpirun. Instances neither
    authenticate nor encrypt, so the network must be a trusted one.
    """
    if not (is_module or Path(script).exists()):
        raise AbeleError(f"There is no script {script}. To run a module, put -m before its name.")
    command = [script, *(arguments or ())]
    # An application that sees a launcher takes its number of replicas from it, and not from its own settings.
    if (instances, replicas, coordinator, instance, scheduled_task()) == (None,) * 5:
        raise Exit(_run_here(command, is_module))

    from abele.launcher.job import plan
    from abele.launcher.supervisor import supervise

    raise Exit(supervise(plan(instances, replicas, coordinator, instance), command, is_module))


def _run_here(command: list[str], is_module: bool) -> int:
    try:
        return run_script(command, is_module)
    except (Exception, KeyboardInterrupt) as error:
        report_failure(error)
        return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
