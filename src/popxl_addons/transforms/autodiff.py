"""Automatic differentiation of graphs with named inputs."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

import popxl
from popxl import Tensor, extend, ops
from popxl.errors import UndefinedValue
from popxl.transforms import ExpectedConnection, GradGraphInfo
from popxl_addons._building.differentiation import differentiate
from popxl_addons.dot_tree import sanitise
from popxl_addons.graph import GraphWithNamedArgs
from popxl_addons.named_replica_grouping import NamedReplicaGrouping
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.variable_factory import NamedVariableFactories, VariableFactory

__all__ = ["autodiff", "autodiff_with_accumulation", "remap_grad_info"]

_COUNTER = "mean_accum_counter"


def autodiff(
    graph: GraphWithNamedArgs | popxl.Graph,
    grads_provided: Iterable[Tensor] | None = None,
    grads_required: Iterable[Tensor] | None = None,
    called_graphs_grad_info: Mapping[Any, Any] | None = None,
) -> GraphWithNamedArgs:
    """The gradient graph that `popxl.transforms.autodiff` builds, with the default patterns applied.

    `called_graphs_grad_info` maps called graphs to their gradients, each plain or wrapped, and
    overrides those that `graph` carries. A `build_grad` of the graph's own module is not used.
    """
    return GraphWithNamedArgs.from_grad_graph(
        differentiate(graph, grads_provided, grads_required, called_graphs_grad_info)
    )


def autodiff_with_accumulation(
    graph: GraphWithNamedArgs | popxl.Graph,
    tensors_to_accumulate_grads: Iterable[Tensor],
    grads_provided: Iterable[Tensor] | None = None,
    grads_required: Iterable[Tensor] | None = None,
    called_graphs_grad_info: Mapping[Any, Any] | None = None,
    replica_groupings: NamedReplicaGrouping | None = None,
) -> tuple[NamedVariableFactories, GraphWithNamedArgs]:
    """A gradient graph that keeps running means of some gradients, and factories for that state.

    The state is passed by reference: `accum.<name>` for each accumulated tensor, grouped as
    `replica_groupings` says under that name, and `mean_accum_counter`, the number of calls so far.
    Zeroing the counter restarts the means.

    The outputs are the gradients of `grads_required`, by default none, with any that are also
    accumulated last.
    """
    accumulated = _named_tensors(graph, tensors_to_accumulate_grads)
    required = dict.fromkeys(() if grads_required is None else grads_required)
    differentiated = [t for t in required if t not in accumulated] + list(accumulated)
    returned = [t for t in differentiated if t in required]

    info = differentiate(graph, grads_provided, differentiated, called_graphs_grad_info)
    gradients = dict(zip(differentiated, info.graph.outputs, strict=True))
    extend.set_outputs(info.graph, [gradients[t] for t in returned])

    with info.graph, popxl.in_sequence():
        factories = {_COUNTER: _zeros(_COUNTER, (), popxl.float32, None)}
        for t, name in accumulated.items():
            grouping = replica_groupings[name] if replica_groupings and name in replica_groupings else None
            factories[f"accum.{name}"] = _zeros(f"accum.{name}", t.shape, t.dtype, grouping)
        state = {name: factory.create_input() for name, factory in factories.items()}
        _accumulate(
            {state[f"accum.{name}"]: gradients[t] for t, name in accumulated.items()}, state[_COUNTER]
        )

    outputs = [extend.connection(t, is_gradient=True) for t in (*returned, *accumulated)]
    info = extend.grad_graph_info(info.graph, info.forward_graph, info.expected_inputs, outputs)
    accumulating = GraphWithNamedArgs.from_grad_graph(info, NamedTensors.from_dict(state))
    return NamedVariableFactories.from_dict(factories), accumulating


def remap_grad_info(
    grad_info: GradGraphInfo, forward_graph: popxl.Graph, backward_graph: popxl.Graph
) -> GradGraphInfo:
    """`grad_info` for another pair of graphs, whose inputs and outputs are in the same positions."""
    old = grad_info.forward_graph
    as_input = dict(zip(old.inputs, forward_graph.inputs, strict=False))
    as_output = dict(zip(old.outputs, forward_graph.outputs, strict=False))
    inputs_first, outputs_first = as_output | as_input, as_input | as_output

    def remapped(c: ExpectedConnection, counterparts: Mapping[Tensor, Tensor]) -> ExpectedConnection:
        if c.fwd_tensor not in counterparts:
            raise ValueError(f"{forward_graph} has no input or output in the position of {c.fwd_tensor}.")
        return extend.connection(counterparts[c.fwd_tensor], is_gradient=c.is_gradient)

    return extend.grad_graph_info(
        backward_graph,
        forward_graph,
        [remapped(c, outputs_first if c.is_gradient else inputs_first) for c in grad_info.expected_inputs],
        [remapped(c, inputs_first) for c in grad_info.expected_outputs],
    )


def _named_tensors(graph: GraphWithNamedArgs | popxl.Graph, tensors: Iterable[Tensor]) -> dict[Tensor, str]:
    args = graph.args if isinstance(graph, GraphWithNamedArgs) else NamedTensors()
    flat_names = {t: name for name, t in args.to_dict().items()}
    names = {t: flat_names.get(t) or sanitise(t.name) for t in tensors}
    # Names that clash are refused here, before the forward graph is changed.
    NamedTensors.pack(names.values(), names)
    return names


def _zeros(
    name: str, shape: tuple[int, ...], dtype: popxl.dtype, grouping: popxl.ReplicaGrouping | None
) -> VariableFactory:
    return VariableFactory(partial(np.zeros, shape, dtype.as_numpy()), dtype, name, True, grouping)


def _accumulate(gradients: Mapping[Tensor, Tensor], counter: Tensor) -> None:
    """Fold each gradient into its running mean, on the IPU that made the gradient, and count the step."""
    ipus = [_ipu_of(gradient) for gradient in gradients.values()] or [_ipu_of(counter)]
    home = ipus[0]
    steps = {ipu: counter if ipu == home else ops.ipu_copy(counter, ipu, home) for ipu in dict.fromkeys(ipus)}
    for (mean, gradient), ipu in zip(gradients.items(), ipus, strict=False):
        with popxl.ipu(ipu):
            ops.var_updates.accumulate_mean_(mean, gradient, steps[ipu])
    with popxl.ipu(home):
        ops.var_updates.accumulate_(counter, popxl.constant(1, popxl.float32))


def _ipu_of(t: Tensor) -> int:
    try:
        return t.ipu
    except UndefinedValue:
        return popxl.context.get_current_context().ipu_id or 0
