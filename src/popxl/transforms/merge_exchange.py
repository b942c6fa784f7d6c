"""Declaring that transfers may happen together. It is checked and recorded, and changes no result."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from popxl._ir.context import CONTEXT
from popxl._ir.op import Op
from popxl._ir.ordering import predecessors
from popxl.context import in_sequence, io_tiles
from popxl.ops.copies import INIT
from popxl.ops.transfers import EXCHANGES

__all__ = ["io_tile_exchange", "merge_exchange"]


@contextmanager
def _new_ops() -> Iterator[list[Op]]:
    """A list that, after the block, holds the ops that it added to the current graph."""
    graph = CONTEXT.graph
    made: list[Op] = []
    last = graph._ops[-1] if graph._ops else None
    yield made
    for op in reversed(graph._ops):
        if op is last:
            break
        made.append(op)
    made.reverse()


def _merge(ops: Sequence[Op]) -> list[list[Op]]:
    """Sort the transfers into as few rounds of mutually unordered ones as can be, and record those."""
    bits = {op: 1 << index for index, op in enumerate(op for op in ops if op.primitive in EXCHANGES)}
    rounds: list[list[Op]] = []
    members: list[int] = []
    for op, before in predecessors(ops, bits):
        index = next((i + 1 for i in reversed(range(len(rounds))) if members[i] & before), 0)
        if index == len(rounds):
            rounds.append([])
            members.append(0)
        rounds[index].append(op)
        members[index] |= bits[op]
    for merged in rounds:
        for op in merged:
            op.hints["merged_into"] = merged[0].id if len(merged) > 1 else None
    return rounds


@contextmanager
def merge_exchange() -> Iterator[None]:
    """Merge the block's host and remote transfers in the current graph, where they are mutually unordered."""
    with _new_ops() as made:
        yield
    _merge(made)


@contextmanager
def io_tile_exchange(verify_overlap: bool = True) -> Iterator[None]:
    """Leave the block's transfers unordered, place them on the IO tiles, and merge them.

    With `verify_overlap`, it is a `RuntimeError` if the block does not come down to a single op.
    """
    with _new_ops() as made, in_sequence(False), io_tiles():
        yield
    remaining = [merged[0] for merged in _merge(made)]
    remaining += [op for op in made if op.primitive not in EXCHANGES and op.primitive is not INIT]
    if verify_overlap and len(remaining) > 1:
        listed = "\n".join(op.describe() for op in remaining)
        raise RuntimeError(
            f"More than one op remains after merging the transfers of io_tile_exchange. The block may hold "
            f"only loads and stores that do not depend on each other.\n{listed}"
        )
