"""`abele run`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from abele.errors import AbeleError


def run(
    script: Annotated[str, Argument(help="A Python file, or with -m a module.")],
    arguments: Annotated[list[str] | None, Argument(help="The script's own.", metavar="[ARGS]...")] = None,
    instances: Annotated[int | None, Option(min=1, help="Processes in all.", show_default="1")] = None,
    replicas: Annotated[int | None, Option(min=1, help="Replicas in all.", show_default="1 each")] = None,
    coordinator: Annotated[str | None, Option(help="Where instance 0 listens.", metavar="HOST:PORT")] = None,
    instance: Annotated[int | None, Option(min=0, help="Start only this instance, from 0.")] = None,
    is_module: Annotated[bool, Option("-m", help="SCRIPT names a module, as for `python -m`.")] = False,
) -> None:
    """Run SCRIPT in several processes, which share the replicas of each Ir("popdist").

    Across hosts, run this on each with --coordinator and --instance, or under srun or mpirun. Instances
    neither authenticate nor encrypt, so the network must be a trusted one.
    """
    from abele.launcher.job import plan
    from abele.launcher.supervisor import supervise

    if not (is_module or Path(script).exists()):
        raise AbeleError(f"There is no script {script}. To run a module, put -m before its name.")
    job = plan(instances, replicas, coordinator, instance)
    raise Exit(supervise(job, [script, *(arguments or ())], is_module))
