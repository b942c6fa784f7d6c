"""Moving data between tensors and streams or remote buffers."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from popxl import dtypes
from popxl._compiler.in_place import settled
from popxl._compiler.scope import Scope
from popxl._ir.context import CONTEXT
from popxl._ir.effects import Effects
from popxl._ir.graph import Graph
from popxl._ir.locating import located
from popxl._ir.op import Op
from popxl._ir.primitive import Primitive
from popxl._ir.slots import Cursor, InputData, OutputData, RemoteData
from popxl._ir.spec import TensorSpec
from popxl._ir.tensor import Constant, Tensor
from popxl.errors import popart_exception
from popxl.ops._rules import like_input, required_tensor
from popxl.ops.copies import init
from popxl.remote_buffer import RemoteBuffer
from popxl.streams import DeviceToHostStream, HostToDeviceStream, Stream
from popxl.tensor import constant

__all__ = ["host_load", "host_store", "remote_code_load", "remote_load", "remote_load_", "remote_store"]


def _next_transfer(scope: Scope, stream: Stream) -> jax.Array:
    position = scope.state[Cursor(stream)]
    scope.count(Cursor(stream))
    return position


def _host_load(scope: Scope, op: Op, allocated: jax.Array) -> jax.Array:
    return scope.load_entry(InputData(op.attrs["stream"]), _next_transfer(scope, op.attrs["stream"]))


def _host_store(scope: Scope, op: Op, x: jax.Array) -> tuple[()]:
    scope.store_entry(OutputData(op.attrs["stream"]), _next_transfer(scope, op.attrs["stream"]), x)
    return ()


def _remote_load(scope: Scope, op: Op, allocated: jax.Array, offset: jax.Array) -> jax.Array:
    slot = RemoteData(op.attrs["buffer"])
    entry = scope.load_entry(slot, offset.reshape(()).astype(jnp.int32))
    # A later store then follows this load, and so needs no copy of the buffer.
    scope.state[slot], entry = settled((scope.state[slot], entry))
    return entry


def _remote_store(scope: Scope, op: Op, x: jax.Array, offset: jax.Array) -> tuple[()]:
    buffer, entry = op.attrs["buffer"], offset.reshape(()).astype(jnp.int32)
    if not (isinstance(given := op.inputs[1], Constant) and 0 <= given._data.item() < buffer.entries):
        # XLA would move an offset that is out of range onto another entry.
        exists = (entry >= 0) & (entry < buffer.entries)
        scope = replace(scope, active=exists if scope.active is None else scope.active & exists)
    scope.store_entry(RemoteData(buffer), entry, x)
    return ()


def _storable(t: Tensor, stream: DeviceToHostStream) -> tuple[()]:
    if t.dtype is not stream.dtype or t.shape != stream.shape:
        raise ValueError(f"{t} does not have the dtype and shape of {stream}.")
    if t.meta_shape:
        raise popart_exception(f"{t} is one replica's shard. Gather it with replicated_all_gather first.")
    return ()


def _entry_spec(t: Tensor, offset: Tensor, buffer: RemoteBuffer) -> TensorSpec:
    buffer.validate_tensor_matches_buffer(t)
    return TensorSpec(buffer.tensor_shape, buffer.tensor_dtype, buffer.meta_shape)


def _entry_storable(t: Tensor, offset: Tensor, buffer: RemoteBuffer) -> tuple[()]:
    buffer.validate_tensor_matches_buffer(t)
    return ()


def _remote_slots(op: Op) -> list[RemoteData]:
    return [RemoteData(op.attrs["buffer"])]


HOST_LOAD = Primitive(
    "HostLoad",
    like_input,
    _host_load,
    contextual=True,
    slots=lambda op: [InputData(op.attrs["stream"]), Cursor(op.attrs["stream"])],
)
HOST_STORE = Primitive(
    "HostStore",
    _storable,
    _host_store,
    contextual=True,
    slots=lambda op: [OutputData(op.attrs["stream"]), Cursor(op.attrs["stream"])],
)
REMOTE_LOAD = Primitive(
    "RemoteLoad", _entry_spec, _remote_load, contextual=True, slots=_remote_slots, same_placement=False
)
REMOTE_LOAD_ = REMOTE_LOAD.as_modifier()
REMOTE_STORE = Primitive(
    "RemoteStore", _entry_storable, _remote_store, contextual=True, slots=_remote_slots, same_placement=False
)
REMOTE_CODE_LOAD = Primitive("RemoteCodeLoad", lambda: (), lambda: ())
EXCHANGES = (HOST_LOAD, HOST_STORE, REMOTE_LOAD, REMOTE_LOAD_, REMOTE_STORE, REMOTE_CODE_LOAD)


def moves_data(op: Op) -> bool:
    """Whether `op`, or a graph under it, uses a stream or a remote buffer, and so cannot just be repeated."""
    return any(isinstance(slot, Cursor | RemoteData) for slot in Effects().op_slots(op))


def _check_stream(stream: object, kind: type[Stream]) -> None:
    if not isinstance(stream, kind):
        raise TypeError(f"A {kind.__name__} is needed, not {type(stream).__name__}.")
    if stream._stream_tensor.ir is not CONTEXT.ir:
        raise ValueError(f"{stream} belongs to another Ir.")


def _offset(offset: int | Tensor) -> Tensor:
    return offset if isinstance(offset, Tensor) else constant(offset, dtypes.uint32, name="offset")


@located
def host_load(h2d_stream: HostToDeviceStream, name: str | None = None) -> Tensor:
    """The stream's next transfer, of shape `h2d_stream.shape`. Each execution takes a new one."""
    _check_stream(h2d_stream, HostToDeviceStream)
    name = name or h2d_stream.tensor_id
    return HOST_LOAD(
        init(h2d_stream.shape, h2d_stream.dtype, f"{name}_init", "undef"), stream=h2d_stream, name=name
    )


@located
def host_store(d2h_stream: DeviceToHostStream, t: Tensor) -> None:
    """Send the present value of `t`, of shape `d2h_stream.shape`, as the stream's next transfer."""
    _check_stream(d2h_stream, DeviceToHostStream)
    HOST_STORE.apply(t, stream=d2h_stream)


@located
def remote_load(remote_buffer: RemoteBuffer, offset: int | Tensor, name: str | None = None) -> Tensor:
    """A copy of entry `offset`, a number or a one-element tensor, of shape `remote_buffer.tensor_shape`."""
    index = _offset(offset)
    name = name or f"id_{remote_buffer.remote_buffer_id}_remote_load"
    allocated = init(remote_buffer.tensor_shape, remote_buffer.tensor_dtype, f"{name}_init", "undef")
    return REMOTE_LOAD(allocated, index, buffer=remote_buffer, name=name)


@located
def remote_load_(remote_buffer: RemoteBuffer, offset: int | Tensor, t: Tensor) -> Tensor:
    """Overwrite `t`, of shape `remote_buffer.tensor_shape`, with entry `offset`. Returns an alias of `t`."""
    loaded = REMOTE_LOAD_(required_tensor(t), _offset(offset), buffer=remote_buffer, name=f"{t.name}_loaded")
    t._meta_shape = loaded.meta_shape
    return loaded


@located
def remote_store(remote_buffer: RemoteBuffer, offset: int | Tensor, t: Tensor) -> None:
    """Overwrite entry `offset` with `t`, of shape `remote_buffer.tensor_shape`, if there is such an entry."""
    REMOTE_STORE.apply(t, _offset(offset), buffer=remote_buffer)


@located
def remote_code_load(graph: Graph, destination: str) -> None:
    """Record that an IPU would fetch the code of `graph` here. It changes no result."""
    if graph == CONTEXT.graph:
        raise ValueError(f"The remote_code_load op cannot load the code of {graph}, in which it stands.")
    if destination != "executable":
        raise NotImplementedError(f"Code can be loaded only to 'executable', not to {destination!r}.")
    REMOTE_CODE_LOAD.apply(hints={"graph": graph, "destination": destination})
