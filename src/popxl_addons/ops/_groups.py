"""The replica group that an op communicates within."""

import popxl


def collective_group(group: popxl.ReplicaGrouping | None) -> popxl.ReplicaGrouping:
    """`group`, or one group of all the replicas."""
    if group is None:
        return popxl.gir().replica_grouping()
    if not group.is_const:
        raise NotImplementedError(f"A collective needs a constant stride, which {group} lacks.")
    return group
