"""What Slurm and Open MPI tell a task through its environment.

JAX's own reading of it is private, and its public search also asks the metadata servers of clouds.
"""

import os
import re
from typing import NamedTuple

# The variables with the fields of a `Task`.
_SLURM = ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID")
_OPEN_MPI = ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK")
# Above those that Linux gives to outgoing connections.
_PORTS = range(61440, 65536)


class Task(NamedTuple):
    """One of `total` processes that a scheduler started."""

    total: int
    number: int
    number_on_this_machine: int


def scheduled_task() -> Task | None:
    """This process, if it is one of several."""
    for names in (_OPEN_MPI, _SLURM):
        if all(name in os.environ for name in names):
            task = Task(*(int(os.environ[name]) for name in names))
            if task.total > 1:
                return task
    return None


def scheduled_coordinator() -> str | None:
    """A `HOST:PORT` that all the tasks agree on. Each job has its own port, so jobs can share a host."""
    # As in `8192.0;tcp://ADDRESS,ADDRESS:PORT`, which Open MPI 5 no longer gives.
    mpirun = os.environ.get("OMPI_MCA_orte_hnp_uri", "")  # noqa: SIM112
    if found := re.match(r"(\d+)\..*?tcp(?:://([^,:]+)|6://\[([^],]+))", mpirun):
        # Only the upper bits differ between jobs.
        return _address(found[2] or f"[{found[3]}]", int(found[1]) >> 12)
    if (nodes := os.environ.get("SLURM_STEP_NODELIST")) and (job := os.environ.get("SLURM_JOB_ID")):
        # The first of `rack[1-2]node[03,07-09],spare` is `rack1node03`.
        return _address(re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).partition(",")[0], int(job))
    return None


def _address(host: str, job: int) -> str:
    return f"{host}:{_PORTS[job % len(_PORTS)]}"
