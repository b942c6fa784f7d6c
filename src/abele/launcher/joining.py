"""Making this process one of a job's, in JAX's distributed runtime."""

import contextlib
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import jax

import popdist
from abele.launcher.job import host_and_port
from popdist import Launch
from popxl.errors import poplar_application_runtime_error, poplar_runtime_error

# After this long without a sign of one instance, JAX ends the others. On one machine the launcher sees
# a death itself, so there an instance may be held up for much longer, as in a debugger.
_SILENCE_SECONDS = 15
_SILENCE_SECONDS_ON_ONE_MACHINE = 3600
# How long a launcher may take to end the other instances, once it knows of a death.
_ENDING_SECONDS = 10


def join(launch: Launch, coordinator: str, gpu: int | None, is_across_hosts: bool) -> None:
    """Return once every instance has joined. It listens only at its address on the coordinator's network."""
    host, port = host_and_port(coordinator)
    # Otherwise gRPC would go through a web proxy that the environment names.
    os.environ["no_grpc_proxy"] = host  # noqa: SIM112
    jax.config.update("jax_check_proxy_envs", False)
    # That service would swallow SIGTERM.
    jax.config.update("jax_enable_preemption_service", False)
    address = _own_address(host, port)
    jax.distributed.initialize(
        coordinator,
        launch.instances,
        launch.instance,
        gpu,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=_SILENCE_SECONDS if is_across_hosts else _SILENCE_SECONDS_ON_ONE_MACHINE,
        coordinator_bind_address=coordinator,
    )
    # The thread that gloo starts takes its scheduling from this one.
    with ThreadPoolExecutor(1, initializer=_wait_for_turns) as starter:
        starter.submit(popdist.listen_for_collectives, address).result()
    # gloo gives up if its first use comes much later in one instance than in another.
    popdist.meet(f"start with {launch.replicas} replicas")


def wait_for_news_of_peers(error: BaseException, is_across_hosts: bool) -> None:
    """Hold back an `error` that may only be the result of another instance's death.

    If it is, a launcher or JAX ends this process meanwhile, and names the instance that failed first.
    """
    if may_come_from_a_peer(error):
        time.sleep(_ENDING_SECONDS + (_SILENCE_SECONDS if is_across_hosts else 0))


def may_come_from_a_peer(error: BaseException | None) -> bool:
    """Whether XLA broke off a run behind `error`, as it does when a collective has lost a member."""
    while error is not None:
        # These are about this instance's own program.
        if isinstance(error, poplar_application_runtime_error | MemoryError):
            return False
        if isinstance(error, poplar_runtime_error | jax.errors.JaxRuntimeError):
            return True
        error = error.__cause__ or error.__context__
    return False


def _wait_for_turns() -> None:
    """Keep this thread from taking the core of another when it wakes, where the system allows that.

    gloo's thread spins while a sender has the lock, so displacing the sender wastes a whole time slice.
    """
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _own_address(host: str, port: int) -> str:
    family, kind, _, _, destination = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        # This only looks up the route, and sends nothing.
        probe.connect(destination)
        return probe.getsockname()[0]
