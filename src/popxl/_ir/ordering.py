"""Which ops a program has declared to come before which, by data dependencies and `in_sequence`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from popxl._ir.context import Chain
from popxl._ir.op import Op


@dataclass
class _Progress:
    step: int = 0
    before_step: int = 0
    through_step: int = 0


def predecessors(ops: Sequence[Op], bits: Mapping[Op, int]) -> Iterator[tuple[Op, int]]:
    """Each op that has a bit, with the union of the bits of the ops that must run before it.

    `ops` are of one graph, in the order made. Only the ops of interest need bits, which keeps this
    close to linear in time and memory.
    """
    last_reader = {t._producer: op for op in ops for t in op.inputs}
    through: dict[Op | None, int] = {}
    chains: dict[Chain, _Progress] = {}
    for op in ops:
        before = 0
        for producer in {t._producer for t in op.inputs}:
            before |= through.pop(producer, 0) if last_reader[producer] is op else through.get(producer, 0)
        if op.order is not None:
            chain = chains.setdefault(op.order.chain, _Progress())
            if op.order.step != chain.step:
                chain.step, chain.before_step = op.order.step, chain.through_step
            before |= chain.before_step
            chain.through_step |= before | bits.get(op, 0)
        if op in last_reader:
            through[op] = before | bits.get(op, 0)
        if op in bits:
            yield op, before
