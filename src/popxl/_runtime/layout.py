"""How a variable's host copy is spread over the replicas, and gathered again."""

import math

import numpy as np

from popxl._ir.variable import Variable


def _rows(variable: Variable) -> np.ndarray:
    """The host copy as one flat row for each group, sharing its memory."""
    groups = variable.replica_grouping.num_groups
    return np.asarray(variable._data).view(variable.dtype.on_device).reshape(groups, variable.nelms)


def _assignment(variable: Variable, replicas: int) -> list[int]:
    # A grouping of one group still applies if the replication factor was changed after it was made.
    grouping = variable.replica_grouping
    return grouping.assignment[:replicas] if grouping.num_groups > 1 else [0] * replicas


def _shard_count(variable: Variable, length: int) -> int:
    assert variable._remote is not None
    group_size = variable.replica_grouping.const_rg.group_size
    # A buffer made by hand does not say, so take the fewest shards that hold the value.
    enough = (k for k in range(1, group_size) if group_size % k == 0 and k * length >= variable.nelms)
    return variable._remote.buffer._shards or next(enough, group_size)


def spread(variable: Variable, destination: np.ndarray) -> None:
    """Fill `destination[r]` with what replica `r` holds of the variable.

    Where the sizes differ, the leading elements are transferred and the rest left as they are.
    """
    rows, length = _rows(variable), math.prod(destination.shape[1:])
    starts = [0] * len(destination)
    if variable._is_sharded:
        shards = _shard_count(variable, length)
        starts = [rank % shards * length for rank in variable.replica_grouping.const_rg._ranks]
    for replica, group in enumerate(_assignment(variable, len(destination))):
        piece = rows[group, starts[replica] : starts[replica] + length]
        destination[replica, ...].reshape(length)[: len(piece)] = piece


def gather(variable: Variable, source: np.ndarray) -> None:
    """Overwrite the host copy with what the first replica of each group holds, given `source[r]`."""
    flat = source.reshape(len(source), math.prod(source.shape[1:]))
    grouping = variable.replica_grouping

    def read_into(row: np.ndarray, replica: int) -> None:
        value = flat[replica]
        if variable._is_sharded:
            members = grouping.const_rg._groups[grouping.const_rg._assignment[replica]]
            value = flat[members[: _shard_count(variable, flat.shape[1])]].reshape(-1)
        row[: len(value)] = value[: len(row)]

    for row, members in zip(_rows(variable), grouping._groups, strict=True):
        read_into(row, members[0])
    if _reads_each_replica(variable):
        everyone = _rows(variable)[_assignment(variable, len(source))]
        for replica, row in enumerate(everyone):
            read_into(row, replica)
        variable._fetched_replicas = everyone


def _reads_each_replica(variable: Variable) -> bool:
    return variable.retrieval_mode == "all_replicas" and variable.replica_grouping.group_size > 1


def read_back(variable: Variable) -> np.ndarray:
    """The host copy itself, or a new array if it is read from all replicas or grouped irregularly."""
    if not _reads_each_replica(variable):
        return variable._data if variable.replica_grouping.is_const else variable._data.copy()
    everyone = variable._fetched_replicas
    if everyone is None:
        everyone = _rows(variable)[_assignment(variable, variable.ir.replication_factor)]
    return everyone.reshape(len(everyone), *variable.shape).view(variable.dtype.as_numpy()).copy()
