"""Making variables, constants, and the inputs and outputs of graphs."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from popxl import dtypes
from popxl._host_data import aligned_copy, as_array
from popxl._ir.checks import check_membership
from popxl._ir.context import CONTEXT
from popxl._ir.spec import TensorSpec, as_shape
from popxl._ir.tensor import Constant, Tensor
from popxl._ir.variable import RemoteEntry, Variable
from popxl._logging import log
from popxl.errors import popart_exception
from popxl.remote_buffer import RemoteBuffer, replica_sharded_buffer
from popxl.replica_grouping import ReplicaGrouping
from popxl.shared_storage import SharedStorage
from popxl.utils import to_numpy

__all__ = [
    "Constant",
    "HostScalarTensor",
    "HostTensor",
    "ScalarType",
    "Tensor",
    "TensorByRef",
    "TensorLike",
    "TensorSpec",
    "Variable",
    "constant",
    "graph_input",
    "graph_output",
    "remote_replica_sharded_variable",
    "remote_variable",
    "replica_sharded_buffer",
    "replica_sharded_variable",
    "variable",
]

ScalarType: TypeAlias = int | float | bool
# A torch tensor is an iterable too; naming it would import torch.
HostTensor: TypeAlias = np.ndarray | Iterable[Any]
HostScalarTensor: TypeAlias = ScalarType | np.generic | HostTensor
TensorLike: TypeAlias = Tensor | HostScalarTensor
RetrievalMode: TypeAlias = Literal["one_per_group", "all_replicas"]

if TYPE_CHECKING:
    TensorByRef: TypeAlias = Tensor
else:

    class TensorByRef:
        """Annotates a parameter of a graph whose in-place changes reach the caller's tensor."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            raise NotImplementedError("TensorByRef is only an annotation; it cannot be constructed.")


def graph_input(
    shape: Iterable[int],
    dtype: dtypes.dtype,
    name: str | None = None,
    by_ref: bool = False,
    meta_shape: Iterable[int] | None = None,
) -> Tensor:
    """Append an input to the current graph. With `by_ref`, changes to it reach the caller's tensor."""
    graph = CONTEXT.graph
    tensor = Tensor._create(graph, TensorSpec(tuple(shape), dtype, as_shape(meta_shape)), name)
    graph._inputs.append(tensor)
    if by_ref:
        graph._by_ref_inputs.add(tensor)
    return tensor


def graph_output(t: Tensor) -> None:
    """Append `t` to the outputs of the current graph, and a result to each call of it made so far."""
    check_membership(CONTEXT.graph, [("A graph output", t)])
    CONTEXT.graph._add_output(t)


def constant(
    data: HostScalarTensor,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Constant:
    """A constant of the current graph, with the shape of `data`, converted as by `utils.to_numpy`."""
    array = to_numpy(data, dtype, downcast, False, log2_scale, nan_on_overflow)
    if dtype is None and dtypes.dtype.as_dtype(array).is_float8:
        raise TypeError("A constant made from float8 data needs its `dtype` stated.")
    return Constant._holding(array, name)


def variable(
    data: HostScalarTensor | SharedStorage,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: RetrievalMode | None = None,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Variable:
    """A tensor of the main graph that keeps its value between runs.

    `data` is converted as by `utils.to_numpy`, and copied unless it is a `np.memmap`. Its shape is
    the variable's or, if `replica_grouping` has several groups, `(groups, *shape)`.
    `retrieval_mode` says whether reading back gives the first replica of each group or all of them.
    Variables of several Irs that are made from one `SharedStorage` have one value on the device.
    """
    graph = CONTEXT.graph
    if graph is not graph.main_graph:
        raise ValueError(f"Variables belong in the main graph, not in {graph}. Pass them in as inputs.")
    if retrieval_mode not in (None, "one_per_group", "all_replicas"):
        raise ValueError(f"retrieval_mode must be 'one_per_group' or 'all_replicas', not {retrieval_mode!r}.")
    storage = data if isinstance(data, SharedStorage) else None
    if storage is None:
        array = to_numpy(data, dtype, downcast, False, log2_scale, nan_on_overflow)
    elif dtype not in (None, storage.dtype):
        raise ValueError(f"A variable of {storage} cannot have the dtype {dtype}.")
    elif retrieval_mode == "all_replicas":
        raise ValueError("A shared storage is read back from one replica of each group, not from all.")
    else:
        array = np.broadcast_to(np.zeros((), storage.dtype.as_numpy()), storage.shape)
    groups = replica_grouping.num_groups if replica_grouping else 1
    if groups > 1 and array.shape[:1] != (groups,):
        raise popart_exception(
            f"Data for {groups} replica groups needs a first axis of {groups}, but has shape {array.shape}."
        )
    is_mapped = isinstance(array, np.memmap)
    if is_mapped and replica_grouping and not replica_grouping.is_const:
        log(
            "WARN",
            "get_tensor_data gives a copy and not the memmap, because you have passed np.memmap data and a "
            "non-const replica grouping.",
        )

    shape = array.shape[1:] if groups > 1 else array.shape
    made = Variable._create(graph, TensorSpec(shape, dtypes.dtype.as_dtype(array)), name)
    made._data = array if is_mapped or storage else aligned_copy(array)
    made._storage = storage
    made._grouping = replica_grouping
    made._retrieval_mode = retrieval_mode or "one_per_group"
    made._resident = made
    return made


def remote_variable(
    data: HostScalarTensor,
    remote_buffer: RemoteBuffer,
    offset: int = 0,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: RetrievalMode | None = "one_per_group",
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Variable:
    """A `variable` that lives in entry `offset` of a remote buffer.

    The program reaches it by `ops.remote_load` and `ops.remote_store`; the result is the handle by
    which a Session reads and writes it.
    """
    if isinstance(data, SharedStorage):
        raise TypeError("A remote variable lives in its remote buffer, so it cannot have a shared storage.")
    made = variable(
        data, dtype, name, downcast, replica_grouping, retrieval_mode, log2_scale, nan_on_overflow
    )
    made._resident, made._remote = None, RemoteEntry(remote_buffer, int(offset))
    return made


def remote_replica_sharded_variable(
    data: HostScalarTensor,
    remote_buffer: RemoteBuffer,
    offset: int = 0,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: RetrievalMode | None = "one_per_group",
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Variable:
    """A `remote_variable` of which each replica holds one flat shard, as long as the buffer's entries.

    The host reads and writes the full value.
    """
    if CONTEXT.ir.replication_factor <= 1:
        raise ValueError("A replica-sharded variable needs a replication factor above 1.")
    shape = as_array(data).shape[1 if replica_grouping and replica_grouping.num_groups > 1 else 0 :]
    if remote_buffer.meta_shape not in ((), shape):
        raise ValueError(f"{remote_buffer} holds shards of shape {remote_buffer.meta_shape}, not of {shape}.")
    made = remote_variable(
        data,
        remote_buffer,
        offset,
        dtype,
        name,
        downcast,
        replica_grouping,
        retrieval_mode,
        log2_scale,
        nan_on_overflow,
    )
    remote_buffer.meta_shape = shape
    made._is_sharded = True
    return made


def replica_sharded_variable(
    data: HostScalarTensor,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    shard_over: int | None = None,
    retrieval_mode: RetrievalMode | None = "one_per_group",
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> tuple[Variable, Tensor]:
    """A `variable` spread over `shard_over` replicas of each group; by default, over all of them.

    Returns the handle by which a Session reads and writes the full value, and this replica's shard,
    of shape `(ceil(nelms / shard_over),)`, which ops read and update in place.
    """
    array = to_numpy(data, dtype, downcast, False, log2_scale, nan_on_overflow)
    dtype = dtypes.dtype.as_dtype(array)
    buffer = replica_sharded_buffer(array.shape, dtype, replica_grouping, shard_over)
    made = remote_replica_sharded_variable(
        array, buffer, 0, dtype, name, downcast, replica_grouping, retrieval_mode
    )
    return made, keep_resident(made, f"{name or 't'}_shard")


def keep_resident(remote: Variable, name: str) -> Tensor:
    """Hold a remote variable in a new tensor of the main graph, instead of in its buffer.

    The tensor is set when weights are uploaded, persists between runs, and is what a fetch reads.
    """
    if remote._remote is None:
        raise ValueError(f"{remote} is not a remote variable.")
    buffer = remote._remote.buffer
    spec = TensorSpec(buffer.tensor_shape, buffer.tensor_dtype, buffer.meta_shape)
    remote._resident = Tensor._create(remote._graph, spec, name)
    return remote._resident
