"""Partitions of the replicas into equal groups."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Protocol


class Replicated(Protocol):
    """What a grouping knows of its Ir."""

    @property
    def replication_factor(self) -> int: ...

    @property
    def instance_replication_factor(self) -> int: ...

    def replica_grouping(self, stride: int = 1, group_size: int | None = None) -> ReplicaGrouping: ...


class ReplicaGrouping:
    """Equal groups of replicas, numbered by first appearance. Made by `Ir.replica_grouping`."""

    _ir: Replicated
    _assignment: tuple[int, ...]
    _groups: list[list[int]]

    def __init__(self) -> None:
        raise RuntimeError("Make a ReplicaGrouping with ir.replica_grouping(stride, group_size).")

    @classmethod
    def _strided(cls, ir: Replicated, stride: int, group_size: int | None) -> ReplicaGrouping:
        replicas = ir.replication_factor
        if not 0 < stride <= replicas or replicas % stride:
            raise ValueError(f"The stride ({stride}) must be a positive divisor of the {replicas} replicas.")
        size = replicas // stride if group_size is None else group_size
        if size <= 0 or replicas % (stride * size):
            raise ValueError(
                f"The group size ({size}) must be positive, and its product with the stride ({stride}) "
                f"must divide the {replicas} replicas."
            )
        return cls._assigned(ir, [r % stride + stride * (r // (stride * size)) for r in range(replicas)])

    @classmethod
    def _assigned(cls, ir: Replicated, assignment: Sequence[int]) -> ReplicaGrouping:
        members: dict[int, list[int]] = {}
        for replica, label in enumerate(assignment):
            members.setdefault(label, []).append(replica)
        if list(members) != list(range(len(members))):
            raise ValueError(f"Groups must be numbered 0, 1, ... in order of first appearance: {assignment}.")
        if len({len(group) for group in members.values()}) != 1:
            raise ValueError(f"All groups must have the same size: {assignment}.")
        grouping = object.__new__(cls)
        grouping._ir = ir
        grouping._assignment = tuple(map(int, assignment))
        grouping._groups = list(members.values())
        return grouping

    @cached_property
    def _gaps(self) -> set[int]:
        return {later - earlier for group in self._groups for earlier, later in pairwise(group)} or {1}

    @cached_property
    def _ranks(self) -> list[int]:
        """Each replica's position in its group."""
        ranks = {replica: rank for group in self._groups for rank, replica in enumerate(group)}
        return [ranks[replica] for replica in range(len(ranks))]

    @property
    def is_const(self) -> bool:
        """Whether the members of every group are one constant stride apart."""
        return len(self._gaps) == 1

    @property
    def stride(self) -> int:
        """The distance between successive members of a group."""
        if not self.is_const:
            raise NotImplementedError(f"{self} has no constant stride; its `const_rg` has one.")
        return min(self._gaps)

    @property
    def group_size(self) -> int:
        """The number of replicas in each group."""
        return len(self._groups[0])

    @property
    def num_groups(self) -> int:
        """The number of groups."""
        return len(self._groups)

    @property
    def assignment(self) -> list[int]:
        """The group of each replica."""
        return list(self._assignment)

    @cached_property
    def const_rg(self) -> ReplicaGrouping:
        """A constant-stride grouping whose groups each lie within one of these."""
        if self.is_const:
            return self
        stride = min(self._gaps)
        size = 0
        for group in self._groups:
            cuts = [i for i in range(1, len(group)) if group[i] - group[i - 1] > stride]
            size = math.gcd(size, *cuts, len(group))
        return self._strided(self._ir, stride if size > 1 else 1, size)

    @property
    def to_device_map(self) -> list[int] | None:
        """For each group of `const_rg`, the group that contains it; None if the stride is constant."""
        return None if self.is_const else [self._assignment[group[0]] for group in self.const_rg._groups]

    @property
    def to_host_map(self) -> list[int] | None:
        """For each group, the group of `const_rg` with its first replica; None if the stride is constant."""
        return None if self.is_const else [self.const_rg._assignment[group[0]] for group in self._groups]

    def transpose(self) -> ReplicaGrouping:
        """The grouping that puts together the replicas of equal rank."""
        return self._assigned(self._ir, self._ranks)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ReplicaGrouping):
            raise TypeError(f"A ReplicaGrouping cannot be compared with {type(other).__name__}.")
        return self._ir is other._ir and self._assignment == other._assignment

    def __hash__(self) -> int:
        return hash(self._assignment)

    def __repr__(self) -> str:
        if not self.is_const:
            return f"ReplicaGrouping(assignment={self.assignment})"
        return (
            f"ReplicaGrouping(num_replicas={len(self._assignment)}, stride={self.stride}, "
            f"group_size={self.group_size}, num_groups={self.num_groups})"
        )
