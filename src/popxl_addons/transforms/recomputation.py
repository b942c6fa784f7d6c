"""Gradient graphs that run the forward graph again, instead of keeping its activations."""

from collections.abc import Iterable

import popxl
from popxl import Tensor, extend, ops
from popxl.transforms import ExpectedConnection, GradGraphInfo
from popxl_addons.graph import GraphWithNamedArgs
from popxl_addons.utils import suffix_graph_name

__all__ = ["add_recompute_inputs", "recompute_graph"]


def recompute_graph(grad_graph: GraphWithNamedArgs) -> GraphWithNamedArgs:
    """A gradient graph with the same outputs, which needs only the inputs of the forward graph.

    Its inputs are, in order:

    1. the incoming gradients and the forward inputs that `grad_graph` takes, in the same order;
    2. the other forward inputs, sorted by name;
    3. any inputs that were added to `grad_graph`, such as accumulators, sorted by name.

    `grad_graph_info.inputs_dict` supplies all the forward inputs.

    A forward graph that uses a stream or a remote buffer might not give the same values again. Its
    activations are kept, so the result is a copy of `grad_graph`.
    """
    info = grad_graph.grad_graph_info
    if any(map(extend.moves_data, extend.ops_of(info.forward_graph))):
        return grad_graph.copy()
    graph = info.graph.ir.create_empty_graph(suffix_graph_name(info.graph.name, "recomp"))
    extend.mark_as_recomputing(graph)
    with graph:
        forward_arguments, gradient_arguments, expected_inputs = add_recompute_inputs(info)
        forward_call = ops.call_with_info(info.forward_graph, inputs_dict=forward_arguments)
        for t in ops.call(info.graph, inputs_dict=info.inputs_dict(forward_call) | gradient_arguments):
            popxl.graph_output(t)
    return GraphWithNamedArgs.from_grad_graph(
        extend.grad_graph_info(graph, info.forward_graph, expected_inputs, info.expected_outputs),
        grad_graph.args.remap(gradient_arguments),
    )


def add_recompute_inputs(
    grad_info: GradGraphInfo,
) -> tuple[dict[Tensor, Tensor], dict[Tensor, Tensor], list[ExpectedConnection]]:
    """Give the current graph the inputs that `recompute_graph` describes.

    Returns the new input for each input of the forward graph, the new input for each input of the
    gradient graph that is not recomputed, and what the leading new inputs stand for.
    """
    forward_inputs = set(grad_info.forward_graph.inputs)
    for_forward: dict[Tensor, Tensor] = {}
    for_gradient: dict[Tensor, Tensor] = {}
    expected = []
    for t, connection in zip(grad_info.graph.inputs, grad_info.expected_inputs, strict=False):
        if connection.is_gradient or connection.fwd_tensor in forward_inputs:
            for_gradient[t] = _input_like(t, extend.is_by_ref(t))
            expected.append(connection)
            if not connection.is_gradient:
                for_forward.setdefault(connection.fwd_tensor, for_gradient[t])
    for t in _by_name(forward_inputs.difference(for_forward)):
        for_forward[t] = _input_like(t, by_ref=False)
        expected.append(extend.connection(t, is_gradient=False))
    for t in _by_name(grad_info.graph.inputs[len(grad_info.expected_inputs) :]):
        for_gradient[t] = _input_like(t, extend.is_by_ref(t))
    return for_forward, for_gradient, expected


def _input_like(t: Tensor, by_ref: bool) -> Tensor:
    return popxl.graph_input(t.shape, t.dtype, t.name, by_ref, t.meta_shape)


def _by_name(tensors: Iterable[Tensor]) -> list[Tensor]:
    return sorted(tensors, key=lambda t: t.name)
