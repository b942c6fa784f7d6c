"""Which instances a launcher starts, and where they find each other."""

import os
import socket
from dataclasses import dataclass
from urllib.parse import urlsplit

from jax._src.clusters import OmpiCluster, SlurmCluster

from abele.errors import AbeleError

_LOOPBACK = "127.0.0.1"
_MOST_ON_ONE_MACHINE = 256
# The variables with the number of tasks, this one's number, and its number on this machine.
_SLURM = ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID")
_OPEN_MPI = ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK")


@dataclass(frozen=True)
class Job:
    """`instances` processes that share `replicas`. Instance 0 listens at `coordinator`.

    Attributes:
        here: The instances that this launcher starts, each with the number of the GPU that it takes,
            or None if it takes all.
    """

    instances: int
    replicas: int
    coordinator: str
    here: dict[int, int | None]


def plan(instances: int | None, replicas: int | None, coordinator: str | None, instance: int | None) -> Job:
    """The job that these options describe. Slurm's or Open MPI's environment supplies those left out."""
    gpu = None
    if instance is None and (task := _scheduled_task()):
        tasks, instance, gpu = task
        if instances not in (None, tasks):
            raise AbeleError(f"--instances is {instances}, but Slurm or Open MPI started {tasks} tasks.")
        instances, coordinator = tasks, coordinator or _scheduled_coordinator()
    if coordinator is None and instance is None:
        instances = instances or 1
        if instances > _MOST_ON_ONE_MACHINE:
            raise AbeleError(f"One machine takes at most {_MOST_ON_ONE_MACHINE} instances, not {instances}.")
        coordinator, here = _free_loopback_address(), dict[int, int | None]((n, n) for n in range(instances))
    elif coordinator is None or instance is None or instances is None:
        raise AbeleError("Across hosts, give all of --coordinator HOST:PORT, --instances and --instance.")
    elif instance >= instances:
        raise AbeleError(f"--instance counts from 0, so it must be below {instances}, not {instance}.")
    else:
        host_and_port(coordinator)
        here = {instance: gpu}
    replicas = replicas or instances
    if replicas % instances:
        raise AbeleError(f"{replicas} replicas cannot be shared equally by {instances} instances.")
    return Job(instances, replicas, coordinator, here)


def host_and_port(address: str) -> tuple[str, int]:
    """The parts of `HOST:PORT`, where an IPv6 host is in brackets."""
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise AbeleError(f"The coordinator must be HOST:PORT, with a port from 1 to 65535, not {address!r}.")


def _scheduled_task() -> tuple[int, int, int] | None:
    for names in (_OPEN_MPI, _SLURM):
        if all(name in os.environ for name in names):
            tasks, task, local = (int(os.environ[name]) for name in names)
            if tasks > 1:
                return tasks, task, local
    return None


def _scheduled_coordinator() -> str | None:
    # JAX's own search also asks the metadata servers of clouds.
    present = (cluster for cluster in (OmpiCluster, SlurmCluster) if cluster.is_env_present())
    return next((cluster.get_coordinator_address(None, None) for cluster in present), None)


def _free_loopback_address() -> str:
    with socket.create_server((_LOOPBACK, 0)) as server:
        return f"{_LOOPBACK}:{server.getsockname()[1]}"
