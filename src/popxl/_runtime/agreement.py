"""Keeping the instances that share a program in step, since a mismatched collective would hang."""

import hashlib

from popxl._compiler import fingerprint
from popxl._compiler.program import Program
from popxl._runtime import instances


class Agreement:
    """Made by every instance for the same program, or by none: a difference raises in all."""

    def __init__(self, program: Program) -> None:
        self._name = _name(program) if program.spread.instances > 1 else None
        self.require("compile")

    def require(self, action: str) -> None:
        """Wait until every instance is about to do `action` to this program."""
        if self._name:
            instances.meet(f"{action} {self._name}")


def _name(program: Program) -> str:
    content = fingerprint.content(program, program.lower)
    # These decide what a fetch exchanges.
    variables = [
        (
            v.shape,
            v.replica_grouping.assignment,
            v.retrieval_mode,
            v._is_sharded,
            v._remote and v._remote.offset,
        )
        for v in program.variables
    ]
    digest = hashlib.sha256(f"{content}{variables}".encode()).hexdigest()[:12]
    ops = sum(len(graph._ops) for graph in program.graphs)
    return f"program {digest} ({ops} ops, {program.spread.count} replicas)"
