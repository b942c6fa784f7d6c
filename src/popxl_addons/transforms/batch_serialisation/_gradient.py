"""Serialising a graph and its gradient together, with the activations kept in buffers between them."""

from popxl import ReplicaGrouping, Tensor
from popxl_addons.graph import GraphWithNamedArgs
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.transforms.batch_serialisation._handles import (
    Handles,
    RemoteHandle,
    batch_serial_buffer,
    convert_tuples,
)
from popxl_addons.transforms.batch_serialisation._loop import (
    BatchSerialResult,
    IoMode,
    batch_serialise,
    check_settings,
)


def batch_serialise_fwd_and_grad(
    forward_graph: GraphWithNamedArgs,
    gradient_graph: GraphWithNamedArgs,
    named_inputs_for_grad_graph: NamedTensors,
    steps: int,
    load_handles: Handles,
    store_streams: Handles,
    store_buffers: Handles,
    seed_input: Tensor | None = None,
    rows: int = 1,
    io_mode: IoMode = "io",
) -> tuple[BatchSerialResult, BatchSerialResult]:
    """`batch_serialise` both graphs, with one set of handles. Each incoming gradient needs a load handle.

    A forward input in `named_inputs_for_grad_graph`, such as a weight, becomes a named input of
    the gradient too, and is added to `gradient_graph.args`. Every other forward tensor that the
    gradient needs is read from the buffer that it is stored to or loaded from. If it has none it
    gets a new one, which a `ReplicaGrouping` as its value in `store_buffers` shards.
    """
    ir = forward_graph.graph.ir
    check_settings(ir, steps, rows, io_mode)
    info = gradient_graph.grad_graph_info
    connections = list(zip(gradient_graph.graph.inputs, info.expected_inputs, strict=False))
    for grad_input, connection in connections:
        if connection.is_gradient and grad_input not in load_handles:
            raise ValueError(
                f"{grad_input}, the gradient of {connection.fwd_tensor}, needs an entry in load_handles."
            )
    convert_tuples(load_handles)
    convert_tuples(store_buffers)

    names = {t: name for name, t in named_inputs_for_grad_graph.to_dict().items()}
    grad_args = gradient_graph.args.copy()
    stores = {t: handle for t, handle in store_buffers.items() if not isinstance(handle, ReplicaGrouping)}
    activations: dict[Tensor, Tensor] = {}
    for grad_input, connection in connections:
        t = connection.fwd_tensor
        if connection.is_gradient:
            continue
        if t in names:
            grad_args.insert(names.pop(t), grad_input, overwrite=True)
            continue
        activations[grad_input] = t
        if isinstance(load_handles.get(t), RemoteHandle):
            stores[t] = load_handles[t]
        elif t not in stores:
            shard_group = store_buffers.get(t)
            with ir.main_graph:
                stores[t] = RemoteHandle(batch_serial_buffer(t, steps, rows, shard_group), 0, shard_group)

    forward = batch_serialise(
        forward_graph, steps, load_handles, store_streams, stores, seed_input, rows, io_mode
    )
    gradient_graph.args = grad_args
    loads = {**load_handles, **{grad_input: stores[t] for grad_input, t in activations.items()}}
    gradient = batch_serialise(gradient_graph, steps, loads, store_streams, stores, None, rows, io_mode)
    gradient.graph = GraphWithNamedArgs(gradient.graph.graph, gradient.graph.args, grad_graph_info=info)
    return forward, gradient
