"""Trees of replica groupings, and the parts of a grouping that lie within one process or link domain."""

import json
import os
from collections.abc import Iterable
from typing import Self

import popxl
from popxl import ReplicaGrouping
from popxl.replica_grouping import Replicated
from popxl_addons.dot_tree import DotTree

__all__ = [
    "NamedReplicaGrouping",
    "fill_none_group",
    "get_ild_replica_grouping",
    "get_ild_size_from_popdist",
    "get_instance_replica_grouping",
    "is_cross_ild",
    "is_cross_instance",
]

_LARGEST_LINK_DOMAIN = 64


class NamedReplicaGrouping(DotTree[ReplicaGrouping]):
    """A tree of replica groupings."""

    @classmethod
    def build_groups(cls, names: Iterable[str], value: ReplicaGrouping) -> Self:
        """A tree with the same grouping under each of `names`."""
        return cls.from_dict(dict.fromkeys(names, value))


def fill_none_group(rg: ReplicaGrouping | None, none_value: ReplicaGrouping) -> ReplicaGrouping:
    """`rg`, or `none_value` if that is None."""
    return none_value if rg is None else rg


def get_ild_size_from_popdist() -> int:
    """The size of an IPU link domain: as `POPLAR_TARGET_OPTIONS` says, or else all replicas, up to 64."""
    return _link_domain_size(None)


def is_cross_instance(replica_grouping: ReplicaGrouping) -> bool:
    """Whether a group spans more replicas than one process drives."""
    return _span(replica_grouping) > replica_grouping._ir.instance_replication_factor


def is_cross_ild(replica_grouping: ReplicaGrouping) -> bool:
    """Whether a group spans more replicas than one link domain holds."""
    return _span(replica_grouping) > _link_domain_size(replica_grouping._ir)


def get_ild_replica_grouping(replica_grouping: ReplicaGrouping | None = None) -> ReplicaGrouping:
    """The grouping, by default of all replicas, with each group cut at the edges of link domains."""
    grouping = replica_grouping or popxl.gir().replica_grouping()
    return _within(grouping, _link_domain_size(grouping._ir), "a link domain")


def get_instance_replica_grouping(replica_grouping: ReplicaGrouping | None = None) -> ReplicaGrouping:
    """A constant-stride form of the grouping, by default of all replicas, that is alike in each process."""
    grouping = replica_grouping or popxl.gir().replica_grouping()
    size = grouping._ir.instance_replication_factor
    if not grouping.is_const:
        return _within(grouping.const_rg, size, "an instance")
    assignment = grouping.assignment
    if assignment != assignment[:size] * (len(assignment) // size):
        raise ValueError(f"{grouping} does not repeat identically on each instance of {size} replicas.")
    return grouping.const_rg


def _span(grouping: ReplicaGrouping) -> int:
    return grouping.stride * grouping.group_size


def _link_domain_size(ir: Replicated | None) -> int:
    options = json.loads(os.environ.get("POPLAR_TARGET_OPTIONS") or "{}")
    if "ipuLinkDomainSize" in options:
        return int(options["ipuLinkDomainSize"])
    return min((ir or popxl.gir()).replication_factor, _LARGEST_LINK_DOMAIN)


def _within(grouping: ReplicaGrouping, size: int, domain: str) -> ReplicaGrouping:
    if grouping.stride > size:
        raise ValueError(f"The stride of {grouping} is larger than {domain}, which has {size} replicas.")
    if _span(grouping) <= size:
        return grouping
    return grouping._ir.replica_grouping(grouping.stride, size // grouping.stride)
