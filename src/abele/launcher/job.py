"""Which instances a launcher starts, and where they find each other."""

import socket
from dataclasses import dataclass
from urllib.parse import urlsplit

from abele.errors import AbeleError
from abele.launcher.schedulers import scheduled_coordinator, scheduled_task

_LOOPBACK = "127.0.0.1"
_MOST_ON_ONE_MACHINE = 256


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
    if instance is None and (task := scheduled_task()):
        tasks, instance, gpu = task
        if instances not in (None, tasks):
            raise AbeleError(f"--instances is {instances}, but Slurm or Open MPI started {tasks} tasks.")
        instances, coordinator = tasks, coordinator or scheduled_coordinator()
        if coordinator is None:
            raise AbeleError("The scheduler does not name its first host, so give --coordinator HOST:PORT.")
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


def _free_loopback_address() -> str:
    with socket.create_server((_LOOPBACK, 0)) as server:
        return f"{_LOOPBACK}:{server.getsockname()[1]}"
