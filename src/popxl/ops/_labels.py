"""Noticing, as a program runs, a label that is no class."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from popxl._compiler.scope import Scope
from popxl._ir.op import Op
from popxl._ir.slots import Counter
from popxl._logging import log
from popxl.errors import poplar_application_runtime_error

_LARGEST = 2**31 - 1


@dataclass(frozen=True)
class StrayLabel(Counter):
    """The magnitude of the furthest label of one sign that is out of range."""

    op: Op
    sign: int
    classes: int
    is_fatal: bool

    def check(self, count: int) -> None:
        if not count:
            return
        message = (
            f"The label {self.sign * count} is not one of the {self.classes} classes, which count from 0. "
            f"To leave rows out of the loss, pass their label as ignore_index.\n{self.op.describe()}"
        )
        if self.is_fatal:
            raise poplar_application_runtime_error(message)
        log("WARN", message)


def label_slots(op: Op, classes: int, is_fatal: bool = True) -> list[Counter]:
    """The `slots` of a loss that calls `report_labels`. A stray label makes the run raise, or else warn."""
    return [StrayLabel(op, sign, classes, is_fatal) for sign in (1, -1)]


def as_classes(labels: jax.Array) -> jax.Array:
    """`labels` as int32, in which a uint32 one can equal a negative `ignore_index`."""
    if labels.dtype.itemsize > 4:
        labels = labels.astype(jnp.int64).clip(-_LARGEST, _LARGEST)
    return labels.astype(jnp.int32)


def report_labels(scope: Scope, op: Op, labels: jax.Array, is_stray: jax.Array) -> None:
    """Have the run name one of the int32 `labels` for which `is_stray` holds, if there is any."""
    assert op.primitive.slots
    labels = jnp.maximum(labels, -_LARGEST)
    for slot in op.primitive.slots(op):
        found = jnp.where(
            is_stray if scope.active is None else is_stray & scope.active, slot.sign * labels, 0
        )
        scope.state[slot] = jnp.maximum(scope.state[slot], found.max(initial=0))
