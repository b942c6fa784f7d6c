"""Refusing programs whose result would depend on an order of ops that they have not declared."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from popxl._ir.aliasing import aliased_inputs, before_modifiers
from popxl._ir.deferred import dense
from popxl._ir.graph import Graph
from popxl._ir.op import Op
from popxl._ir.ordering import predecessors
from popxl._ir.tensor import Tensor
from popxl.errors import popart_exception


class _Access(NamedTuple):
    op: Op
    tensor: Tensor
    writes: bool


def check_unambiguous(graph: Graph) -> None:
    """Raise if an in-place op and another use of the same elements are not ordered either way."""
    doubtful = {root: uses for root, uses in _accesses(graph).items() if not _plainly_ordered(uses)}
    ops = list(dict.fromkeys(use.op for uses in doubtful.values() for use in uses))
    bits = {op: 1 << index for index, op in enumerate(ops)}
    before = dict(predecessors(graph._ops, bits)) if bits else {}
    for root, uses in doubtful.items():
        region = functools.cache(functools.partial(_region, root))
        earlier: dict[Op, list[_Access]] = defaultdict(list)
        users = writers = 0
        for use in uses:
            unordered = (users if use.writes else writers) & ~before[use.op] & ~bits[use.op]
            for other in (access for index in _set_bits(unordered) for access in earlier[ops[index]]):
                if _would_conflict(use, other) and region(use.tensor) & region(other.tensor):
                    raise popart_exception(_message(graph, root, *sorted((other, use), key=_reads_only)))
            earlier[use.op].append(use)
            users |= bits[use.op]
            writers |= bits[use.op] if use.writes else 0


def _accesses(graph: Graph) -> dict[Tensor, list[_Access]]:
    """The reads and in-place writes of each tensor that owns storage, through any of its aliases."""
    roots: dict[Tensor, list[Tensor]] = {}
    accesses = defaultdict(list)
    for op in graph._ops:
        for t in op.outputs[:1]:
            if sources := aliased_inputs(t):
                roots[t] = list(dict.fromkeys(root for s in sources for root in roots.get(s, [s])))
        for index, t in enumerate(() if op.primitive.write_back else op.inputs):
            for root in roots.get(t, [t]):
                accesses[root].append(_Access(op, t, op.primitive.in_place and index == 0))
    return accesses


def _plainly_ordered(uses: list[_Access]) -> bool:
    """Whether nothing writes, or one `in_sequence` block puts all the uses in a row."""
    return not any(use.writes for use in uses) or all(
        a is b or (a.order and b.order and a.order.chain is b.order.chain and a.order.step < b.order.step)
        for a, b in pairwise(use.op for use in uses)
    )


def _would_conflict(a: _Access, b: _Access) -> bool:
    # Transfers always keep the order in which they were made.
    return (a.writes or b.writes) and not (a.op.primitive.slots and b.op.primitive.slots)


def _reads_only(use: _Access) -> bool:
    return not use.writes


def _set_bits(mask: int) -> Iterator[int]:
    while mask:
        yield (index := mask.bit_length() - 1)
        mask ^= 1 << index


def _region(root: Tensor, tensor: Tensor) -> int:
    """The elements of `root` that `tensor` covers, as the bits of a number."""
    covered = np.zeros(root.nelms + 1, bool)
    covered[_element_numbers(root, tensor)] = True
    return int.from_bytes(np.packbits(covered[1:]).tobytes())


def _element_numbers(root: Tensor, tensor: Tensor) -> np.ndarray:
    """For each element of `tensor`, which of `root` it is, counted from 1; 0 for one of another tensor."""
    tensor = before_modifiers(tensor)
    if tensor is root:
        return np.arange(1, root.nelms + 1, dtype=np.uint32).reshape(root.shape)
    view = tensor._producer
    if view is None or not aliased_inputs(tensor) or view.primitive.contextual:
        return np.zeros(tensor.shape, np.uint32)
    return np.asarray(dense(view.lower(None, [_element_numbers(root, source) for source in view.inputs])[0]))


def _message(graph: Graph, root: Tensor, write: _Access, other: _Access) -> str:
    return (
        f"Inplacing ambiguity detected. In {graph.id or 'the main graph'}, {write.op.primitive.name} "
        f"overwrites {root.name}, which {other.op.primitive.name} also uses, in no declared order. "
        "Build them inside `with popxl.in_sequence():`, or use the tensor that the in-place op returns.\n"
        f"{write.op.describe()}\n{other.op.describe()}"
    )
