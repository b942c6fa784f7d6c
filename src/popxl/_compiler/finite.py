"""Finding the first op of a run that makes a NaN or an infinity."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np

from popxl._compiler.replicas import Replicas
from popxl._ir.deferred import Deferred, Value
from popxl._ir.effects import Effects
from popxl._ir.graph import Graph
from popxl._ir.op import Op
from popxl._ir.slots import Counter, InputData, RemoteData, Slot
from popxl._ir.transposed import as_stored


class Scope(Protocol):
    """What the checks use of the scope that is being lowered."""

    replicas: Replicas
    state: dict[Slot, jax.Array]
    active: jax.Array | None


class _Event(enum.IntEnum):
    MADE_INFINITY = 1
    MADE_NAN = 2
    # Plus the index of the operand that held it.
    GIVEN_NAN = 3


@dataclass(frozen=True)
class _Culprit(Counter):
    """The id of the op, on the replicas where it failed."""


@dataclass(frozen=True)
class _What(Counter):
    """The culprit's `_Event`."""


@dataclass(frozen=True)
class _Within(Counter):
    """Set if the culprit ran inside this call; for the call of a loop's body, to the iteration from 1."""

    site: Op


class CheckedEffects(Effects):
    """The effects of a program whose every op is checked. What is found is carried in counters."""

    def op_slots(self, op: Op) -> list[Slot]:
        return [*super().op_slots(op), _Culprit(), _What(), *([_Within(op)] if op.graphs else [])]


def is_clean(scope: Scope) -> jax.Array:
    """Whether no replica has found anything yet."""
    return ~scope.replicas.any(scope.state[_Culprit()] > 0)


def note_site(scope: Scope, site: Op, was_clean: jax.Array, iteration: jax.Array | int) -> None:
    """Record a call that has just returned, if the culprit was found inside it."""
    is_inside = was_clean & (scope.state[_Culprit()] > 0)
    scope.state[_Within(site)] += jnp.where(is_inside, iteration + 1, 0).astype(jnp.int32)


def check_results(scope: Scope, op: Op, operands: Sequence[Value], results: Sequence[Value]) -> None:
    """Record `op` if it is the first to give a NaN, or to turn finite values into an infinity."""
    if not any(_is_float(as_stored(result)) for result in results):
        return
    # An infinity that comes from outside is taken to be meant, as in an attention mask.
    given_infinity = _loads(op) | scope.replicas.any(_holds(jnp.isinf, operands))
    event = jnp.where(_holds(jnp.isinf, results) & ~given_infinity, int(_Event.MADE_INFINITY), 0)
    nan_event = jnp.int32(_Event.MADE_NAN)
    for index, operand in enumerate(operands):
        nan_event = jnp.where(_holds(jnp.isnan, [operand]), _Event.GIVEN_NAN + index, nan_event)
    event = jnp.where(_holds(jnp.isnan, results), nan_event, event)

    is_first = is_clean(scope) & (event > 0)
    if scope.active is not None:
        is_first &= scope.active
    scope.state[_Culprit()] += jnp.where(is_first, op.id, 0).astype(jnp.int32)
    scope.state[_What()] += jnp.where(is_first, event, 0).astype(jnp.int32)


def _loads(op: Op) -> bool:
    return any(isinstance(slot, InputData | RemoteData) for slot in Effects().op_slots(op))


def _is_float(value: Value) -> bool:
    return not isinstance(value, Deferred) and jnp.issubdtype(value.dtype, jnp.inexact)


def _holds(test: Callable[..., jax.Array], values: Sequence[Value]) -> jax.Array:
    found = jnp.bool_(False)
    for value in filter(_is_float, map(as_stored, values)):
        found |= test(value).any()
    return found


def raise_if_found(graphs: Sequence[Graph], counters: Sequence[Counter], counts: np.ndarray) -> None:
    """Report the culprit of a run whose counters ended as `counts[replica, counter]`, if it has one."""
    if _Culprit() not in counters:
        return
    replicas = np.flatnonzero(counts[:, counters.index(_Culprit())]).tolist()
    if not replicas:
        return
    found = dict(zip(counters, counts[replicas[0]].tolist(), strict=False))
    op = next(op for graph in graphs for op in graph._ops if op.id == found[_Culprit()])
    others = f" (and on {', '.join(map(str, replicas[1:]))})" if replicas[1:] else ""
    lines = [f"{op.primitive.name} {_deed(op, found[_What()])} on replica {replicas[0]}{others}."]
    lines.append(op.describe())
    graph, iteration = op.graph, 0
    while site := next((s for s in graph._call_sites if found.get(_Within(s))), None):
        if site.graph._is_loop_wrapper:
            iteration = found[_Within(site)] - 1
        elif graph._is_loop_wrapper:
            lines.append(f"  in iteration {iteration} (from 0) of the loop at {site.source}")
        else:
            lines.append(f"  in {graph.name}, called at {site.source}")
        graph = site.graph
    raise FloatingPointError("\n".join(lines))


def _deed(op: Op, event: int) -> str:
    if event >= _Event.GIVEN_NAN:
        return f"was given a NaN in {op.inputs[event - _Event.GIVEN_NAN].name}"
    if event == _Event.MADE_INFINITY:
        return "made an infinity"
    return "loaded a NaN" if _loads(op) else "made a NaN"
