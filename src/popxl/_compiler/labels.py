"""Finding, in what XLA has compiled, the op that each instruction came from."""

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

from popxl._ir.graph import Graph
from popxl._ir.op import Op

_INSTRUCTION = re.compile(r'^\s*(?:ROOT )?%?(\S+) = (.*)\bop_name="([^"]*)"', re.MULTILINE)
_TARGET = re.compile(r'custom_call_target="([^"]*)"')
_LABEL = re.compile(r"\.op(\d+)\b")


class Origin(NamedTuple):
    op: Op
    # The name of the code outside XLA that the instruction calls, if it does.
    target: str | None


def label(op: Op) -> str:
    """The JAX name scope that `op` is lowered in, which XLA keeps with its instructions."""
    return f"{_as_word(op.primitive.name)}.op{op.id}"


@functools.lru_cache(1024)
def _as_word(name: str) -> str:
    return re.sub(r"\W", "_", name)


def origins(hlo: str, graphs: Iterable[Graph]) -> dict[str, Origin]:
    """The innermost op of each instruction in the text of a compiled program, by the instruction's name."""
    ops = {str(op.id): op for graph in graphs for op in graph._ops}
    found = {}
    for name, definition, scopes in _INSTRUCTION.findall(hlo):
        if labelled := [ops[number] for number in _LABEL.findall(scopes) if number in ops]:
            target = _TARGET.search(definition)
            found[name] = Origin(labelled[-1], target[1] if target else None)
    return found


def labelled_op(scopes: str, graph: Graph) -> Op | None:
    """The innermost op under `graph` that the name scopes of a JAX equation stand for."""
    ops = {str(op.id): op for reached in graph._reachable() for op in reached._ops}
    return next((ops[number] for number in reversed(_LABEL.findall(scopes)) if number in ops), None)
