"""Keeping the instances that share a program in step, since a mismatched collective would hang."""

import hashlib
from collections.abc import Iterable

import numpy as np

from popxl._compiler import fingerprint
from popxl._compiler.program import Program
from popxl._ir.variable import Variable
from popxl._runtime import instances, layout
from popxl.errors import popart_runtime_error


class Agreement:
    """Made by every instance for the same program, or by none: a difference raises in all."""

    def __init__(self, program: Program) -> None:
        self._name = _name(program) if program.spread.instances > 1 else None
        self._spread = program.spread
        self._spanning = _spanning_groups(program) if self._name else {}
        self._checksums = np.zeros(len(self._spanning), np.uint32)
        self._has_uploaded = False
        self.require("compile")

    def require(self, action: str) -> None:
        """Wait until every instance is about to do `action` to this program."""
        if self._name:
            instances.meet(f"{action} {self._name}")

    def note_upload(self, variables: Iterable[Variable]) -> None:
        """The host copies of `variables` are going to the device. The next run compares them."""
        uploaded = set(variables)
        for index, ((variable, group), holders) in enumerate(self._spanning.items()):
            if variable in uploaded:
                self._has_uploaded = True
                if self._spread.instance in holders:
                    self._checksums[index] = layout.checksum(variable, group)

    def require_to_run(self) -> None:
        """As `require`, and refuse if the replicas of a group would start from different values."""
        if not self._has_uploaded:
            self.require("run")
            return
        self.require("run, after an upload,")
        everyone = np.zeros((self._spread.instances, len(self._checksums)), np.uint32)
        everyone[self._spread.instance] = self._checksums
        instances.merge(everyone)
        for index, ((variable, _), holders) in enumerate(self._spanning.items()):
            if len(set(everyone[holders, index].tolist())) > 1:
                raise popart_runtime_error(
                    f"The instances gave different values for {variable.id}, although replicas of one group "
                    "must start equal. Seed the random generator alike in each, or give the variable a "
                    "replica grouping if its values are meant to differ."
                )
        self._has_uploaded = False


def _spanning_groups(program: Program) -> dict[tuple[Variable, int], list[int]]:
    """The instances that hold each group of a variable, where those are several. Shards differ anyway."""
    spread, found = program.spread, {}
    for variable in program.variables:
        if variable._storage is None and not variable._is_sharded:
            for group, members in enumerate(variable.replica_grouping._groups):
                holders = sorted({replica // len(spread.local) for replica in members})
                if len(holders) > 1:
                    found[variable, group] = holders
    return found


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
