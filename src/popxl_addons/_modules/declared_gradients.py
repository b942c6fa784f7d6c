"""Pairing a graph that a program built itself with the graph that it is the gradient of."""

from collections.abc import Collection, Mapping

import popxl
from popxl import Tensor, extend
from popxl.transforms import GradGraphInfo


def create_grad_graph_info(
    ir: popxl.Ir,
    fwd_graph: popxl.Graph,
    grad_graph: popxl.Graph,
    grad_input_to_fwd_output: Mapping[Tensor, Tensor],
    grad_output_to_fwd_input: Mapping[Tensor, Tensor],
    fwd_tensors: Collection[Tensor],
) -> GradGraphInfo:
    """Declare a graph that was built by hand to be the gradient of `fwd_graph`.

    The mappings give the forward tensor for each input and output of `grad_graph`. An input carries
    that tensor's value if either of the two is in `fwd_tensors`, and otherwise its gradient. Where
    several inputs stand for one forward output, the first is its gradient.
    """
    if fwd_graph.ir is not ir or grad_graph.ir is not ir:
        raise ValueError(f"{fwd_graph} and {grad_graph} must both belong to {ir}.")
    sources = [grad_input_to_fwd_output[t] for t in grad_graph.inputs]
    inputs = []
    for index, (t, source) in enumerate(zip(grad_graph.inputs, sources, strict=True)):
        leads = source in fwd_graph.outputs and sources.count(source) > 1 and sources.index(source) == index
        is_value = t in fwd_tensors or (source in fwd_tensors and not leads)
        inputs.append(extend.connection(source, is_gradient=not is_value))
    outputs = [extend.connection(grad_output_to_fwd_input[t], is_gradient=True) for t in grad_graph.outputs]
    return extend.grad_graph_info(grad_graph, fwd_graph, inputs, outputs)
