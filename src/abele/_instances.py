"""Models whose replicas are shared among the instances of `abele run`."""

import json
from collections.abc import Callable
from typing import TypeVar

import popdist
import popxl
from abele.errors import AbeleError
from popdist import broadcast

Value = TypeVar("Value")

_MOST_REPLICAS = 256


def check_replicas(replicas: int) -> None:
    """Require a number that can run. One replica is a process's own, and more are shared."""
    if not 0 < replicas <= _MOST_REPLICAS:
        raise AbeleError(f"The number of replicas must be from 1 to {_MOST_REPLICAS}, not {replicas}.")
    if replicas > 1:
        _check_shareable(replicas)


def replicas_for_command(replicas: int | None) -> int:
    """The number of replicas for `--replicas`, which every instance must have a part of."""
    replicas = popdist.getNumTotalReplicas() if replicas is None else replicas
    _check_shareable(replicas)
    return replicas


def _check_shareable(replicas: int) -> None:
    if replicas % (instances := popdist.getNumInstances()):
        raise AbeleError(f"{replicas} replicas cannot be shared equally by {instances} instances.")


def shared_ir(replicas: int) -> popxl.Ir:
    """An Ir of `replicas` in all."""
    ir = popxl.Ir("popdist" if replicas > 1 else 1)
    ir.replication_factor = replicas
    return ir


def own_replicas(ir: popxl.Ir) -> int | slice:
    """The index that makes this instance's data for a stream from a row for each replica."""
    count = ir.instance_replication_factor
    first = 0 if count == ir.replication_factor else count * popdist.getInstanceIndex()
    return first if count == 1 else slice(first, first + count)


def is_first() -> bool:
    """Whether this is the instance that reads the user's input and writes the results."""
    return popdist.getInstanceIndex() == 0


def from_first(make: Callable[[], Value]) -> Value:
    """The JSON value that `make` gives in the first instance, which alone calls it."""
    if popdist.getNumInstances() == 1:
        return make()
    return json.loads(broadcast(json.dumps(make()).encode() if is_first() else b""))
