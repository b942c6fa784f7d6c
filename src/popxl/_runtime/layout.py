"""How a variable's host copy is spread over the replicas, and gathered again."""

import math
import zlib
from collections.abc import Mapping, Sequence

import numpy as np

from popxl._ir.variable import Variable


def _rows(variable: Variable) -> np.ndarray:
    """The host copy as one flat row for each group, sharing its memory."""
    groups = variable.replica_grouping.num_groups
    return np.asarray(variable._data).view(variable.dtype.on_device).reshape(groups, variable.nelms)


def checksum(variable: Variable, group: int) -> int:
    """The CRC-32 of what the host copy holds for `group`."""
    value = zlib.crc32(_rows(variable)[group].view(np.uint8).data)
    variable._drop_pages()
    return value


def _groups_of(variable: Variable, replicas: Sequence[int]) -> list[int]:
    # A grouping of one group still applies if the replication factor was changed after it was made.
    grouping = variable.replica_grouping
    return [grouping._assignment[r] for r in replicas] if grouping.num_groups > 1 else [0] * len(replicas)


def _shard_count(variable: Variable, length: int) -> int:
    assert variable._remote is not None
    group_size = variable.replica_grouping.const_rg.group_size
    # A buffer made by hand does not say, so take the fewest shards that hold the value.
    enough = (k for k in range(1, group_size) if group_size % k == 0 and k * length >= variable.nelms)
    return variable._remote.buffer._shards or next(enough, group_size)


def in_place(variable: Variable, replicas: Sequence[int]) -> np.ndarray | None:
    """A flat row for each of `replicas`, if the host copy has them side by side already."""
    if variable._remote is not None:
        return None
    groups = _groups_of(variable, replicas)
    first, end = groups[0], groups[0] + len(groups)
    return _rows(variable)[first:end] if groups == list(range(first, end)) else None


def spread(variable: Variable, destination: np.ndarray, replicas: Sequence[int]) -> None:
    """Fill `destination[i]` with what `replicas[i]` holds of the variable.

    Where the sizes differ, the leading elements are transferred and the rest left as they are.
    """
    rows, length = _rows(variable), math.prod(destination.shape[1:])
    starts = [0] * len(replicas)
    if variable._is_sharded:
        shards, ranks = _shard_count(variable, length), variable.replica_grouping.const_rg._ranks
        starts = [ranks[replica] % shards * length for replica in replicas]
    for lane, (group, start) in enumerate(zip(_groups_of(variable, replicas), starts, strict=True)):
        piece = rows[group, start : start + length]
        destination[lane, ...].reshape(length)[: len(piece)] = piece


def _holders(variable: Variable, readers: Sequence[int], length: int) -> list[list[int]]:
    """For each of `readers`, the replicas whose pieces of `length` elements make up its value."""
    if not variable._is_sharded:
        return [[replica] for replica in readers]
    grouping, shards = variable.replica_grouping.const_rg, _shard_count(variable, length)
    return [grouping._groups[grouping._assignment[replica]][:shards] for replica in readers]


def _readers(variable: Variable) -> Sequence[int]:
    if _reads_each_replica(variable):
        return range(variable.ir.replication_factor)
    return [members[0] for members in variable.replica_grouping._groups]


def replicas_read(variable: Variable, length: int) -> list[int]:
    """The replicas that `gather` looks at, if each holds `length` elements."""
    return sorted(
        {replica for holders in _holders(variable, _readers(variable), length) for replica in holders}
    )


def gather(variable: Variable, held: Mapping[int, np.ndarray]) -> None:
    """Overwrite the host copy with what the first replica of each group holds, given `held[replica]`."""
    variable._reclaim()
    length = next(iter(held.values())).size

    def read_into(rows: np.ndarray, readers: Sequence[int]) -> None:
        for row, holders in zip(rows, _holders(variable, readers, length), strict=True):
            for position, replica in enumerate(holders):
                piece = row[position * length : (position + 1) * length]
                piece[:] = held[replica].reshape(-1)[: len(piece)]

    read_into(_rows(variable), [members[0] for members in variable.replica_grouping._groups])
    if _reads_each_replica(variable):
        variable._fetched_replicas = _rows(variable)[_groups_of(variable, _readers(variable))]
        read_into(variable._fetched_replicas, _readers(variable))


def _reads_each_replica(variable: Variable) -> bool:
    return variable.retrieval_mode == "all_replicas" and variable.replica_grouping.group_size > 1


def one_per_group(variable: Variable, array: np.ndarray) -> np.ndarray:
    """What `read_back` gave, in the variable's `shape_on_host`."""
    if not _reads_each_replica(variable) or array.shape != (len(_readers(variable)), *variable.shape):
        return array
    return array[[members[0] for members in variable.replica_grouping._groups]].reshape(
        variable.shape_on_host
    )


def read_back(variable: Variable) -> np.ndarray:
    """The host copy itself, or a new array if it is read from all replicas or grouped irregularly."""
    if variable._storage:
        return variable._storage.read()
    if not _reads_each_replica(variable):
        return variable._data if variable.replica_grouping.is_const else np.array(variable._data)
    everyone = variable._fetched_replicas
    if everyone is None:
        everyone = _rows(variable)[_groups_of(variable, _readers(variable))]
    return everyone.reshape(len(everyone), *variable.shape).view(variable.dtype.as_numpy()).copy()
