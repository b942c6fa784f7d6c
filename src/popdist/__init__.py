"""What a program asks about the launcher, `abele run`. Without it there is one instance with one replica."""

from popxl import _launch
from popxl._jax_internals import listen_for_collectives
from popxl._launch import Launch
from popxl._runtime import instances as _instances


def isPopdistEnvSet() -> bool:
    """Whether the launcher started this process."""
    return _launch.is_launched()


def getNumInstances() -> int:
    """The number of processes that share the replicas."""
    return Launch.current().instances


def getInstanceIndex() -> int:
    """This process's number among them."""
    return Launch.current().instance


def getNumTotalReplicas() -> int:
    """The number of replicas that `Ir("popdist")` starts with, over all instances."""
    return Launch.current().replicas


def getNumLocalReplicas() -> int:
    """How many of them this process drives."""
    return getNumTotalReplicas() // getNumInstances()


def getReplicaIndexOffset() -> int:
    """The number of the first of those."""
    return getInstanceIndex() * getNumLocalReplicas()


def meet(purpose: str) -> None:
    """Wait for the other instances, and raise in each unless all came with the same `purpose`."""
    _instances.meet(purpose)


def broadcast(message: bytes) -> bytes:
    """The `message` of instance 0. Every instance must call it."""
    return _instances.broadcast(message)
