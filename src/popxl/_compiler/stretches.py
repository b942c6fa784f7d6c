"""Finding the stretches that a long graph repeats, as an unrolled loop does, so that each is traced once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Number
from operator import attrgetter

from popxl._ir.graph import Graph
from popxl._ir.op import Op
from popxl._ir.tensor import Tensor

# A shorter graph is traced quickly enough, and each of its ops keeps a label of its own.
_LEAST_GRAPH_OPS = 2000
# Calling a stretch costs as much as tracing a few ops.
_LEAST_STRETCH_OPS = 128
_TYPE = attrgetter("_shape", "_dtype")


@dataclass(eq=False)
class Stretch:
    """Consecutive ops that only compute.

    Attributes:
        inputs: What they read that is made elsewhere.
        outputs: What they make that is used elsewhere.
        original: An earlier stretch that computes the same function, on the same lines of the program.
    """

    ops: Sequence[Op]
    inputs: list[Tensor]
    outputs: list[Tensor]
    original: Stretch | None = None


def with_stretches(graph: Graph) -> Sequence[Op | Stretch]:
    """The ops of `graph` in order, with each stretch that comes more than once as one item."""
    ops = graph._ops
    if len(ops) < _LEAST_GRAPH_OPS:
        return ops
    numbers: dict[Hashable, int] = {}
    kinds = [numbers.setdefault(_kind(op), len(numbers)) for op in ops]
    last_uses = {t: index for index, op in enumerate(ops) for t in op.inputs}
    last_uses |= dict.fromkeys(graph._outputs, len(ops))

    originals: dict[Hashable, Stretch] = {}
    cut = []
    for start, end in _cuts(kinds):
        stretch, wiring = _wired(ops[start:end], end, last_uses)
        original = originals.setdefault((tuple(kinds[start:end]), wiring), stretch)
        stretch.original = None if original is stretch else original
        cut.append((start, end, stretch))

    repeated = {stretch.original for _, _, stretch in cut}
    items: list[Op | Stretch] = []
    done = 0
    for start, end, stretch in cut:
        if stretch.original or stretch in repeated:
            items += [*ops[done:start], stretch]
            done = end
    return items + ops[done:]


def _kind(op: Op) -> Hashable:
    """What ops have in common if they lower alike. One with an effect or a view is like no other."""
    primitive = op.primitive
    if primitive.contextual or primitive.in_place or primitive.write_back or primitive.modifies:
        return op
    attrs = _exact([*op.attrs.items()]) if op.attrs else None
    return (primitive, op.source, op.keywords, attrs, len(op.inputs), *map(_TYPE, op.inputs + op.outputs))


def _exact(value: object) -> Hashable:
    """Equality would confuse 1 with True, and 0.0 with -0.0."""
    if isinstance(value, tuple | list):
        return (type(value), *map(_exact, value))
    return (type(value), repr(value)) if isinstance(value, Number | str) else id(value)


def _cuts(kinds: Sequence[int]) -> Iterator[tuple[int, int]]:
    """A stretch ends where its first kind of op comes again, so that a loop is cut alike each time round."""
    counts = Counter(kinds)
    start = 0
    for index, kind in enumerate(kinds):
        is_alone = counts[kind] == 1
        if index - start >= _LEAST_STRETCH_OPS and (is_alone or kind == kinds[start]):
            yield start, index
            start = index
        if is_alone:
            start = index + 1


def _wired(ops: Sequence[Op], end: int, last_uses: dict[Tensor, int]) -> tuple[Stretch, Hashable]:
    """The stretch of `ops`, and how they are connected, with tensors numbered as they first appear."""
    numbers: dict[Tensor, int] = {}
    inputs, outputs, read = [], [], []
    for op in ops:
        for t in op.inputs:
            if t not in numbers:
                numbers[t] = len(numbers)
                inputs.append(t)
            read.append(numbers[t])
        for t in op.outputs:
            numbers[t] = len(numbers)
            if last_uses.get(t, 0) >= end:
                outputs.append(t)
    return Stretch(ops, inputs, outputs), (tuple(read), tuple(numbers[t] for t in outputs))
