"""A module or a graph as a JAX function of its parameters."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import popxl
from abele.errors import AbeleError
from popart import popart_exception
from popxl.functional import graph_function, host_value
from popxl_addons import BoundGraph, GraphWithNamedArgs, Module
from popxl_addons.dot_tree import sanitise

Parameters = dict[str, Any]


def to_jax(module: Any, *input_specs: Any, **options: Any) -> tuple[Callable[..., Any], Parameters]:
    """A pure JAX `function(parameters, *inputs)`, and the parameters as nested dicts by the module's names.

    The function returns one array, or a tuple of several. `jax.jit`, `jax.grad` and `jax.vmap` work on it.

    Args:
        module: A module, or a function of tensors, which is built now. Or a graph that is built already:
            the parameters of a bound one have the values of its variables.
        input_specs: The arguments to build with. Each that has a `shape` and a `dtype` becomes an input.
        options: Keyword arguments to build with.
    """
    is_built = isinstance(module, popxl.Graph | GraphWithNamedArgs | BoundGraph)
    graph = module if is_built else _build(module, input_specs, options)
    bound = graph.args if isinstance(graph, BoundGraph) else {}
    if isinstance(graph, BoundGraph):
        graph = graph.source or graph.graph
    if isinstance(graph, popxl.Graph):
        graph = GraphWithNamedArgs(graph)
    names = {t: sanitise(t.name) for t in bound} | {t: name for name, t in graph.args.to_dict().items()}
    try:
        # Values are drawn in the order that `init` uses.
        values = {
            name: host_value(bound[t]) if t in bound else _first_value(graph, name, t)
            for t, name in sorted(names.items(), key=lambda item: item[1])
        }
        results = len(graph.graph.outputs)
        gradients = dict(graph.called_graphs_grad_info)
        if isinstance(module, Module) and module.implements_grad_graph:
            floats = [t for t in graph.graph.inputs if t.dtype.is_floating_point]
            gradients[graph.graph] = graph.autodiff(grads_required=floats).grad_graph_info
        run = jax.jit(graph_function(graph.graph, gradients))
    except popart_exception as error:
        raise AbeleError(str(error)) from error
    signature = graph.graph.inputs
    others = [t for t in signature if t not in names]

    def function(parameters: Parameters, *inputs: Any) -> Any:
        if len(inputs) != len(others):
            wanted = ", ".join(["parameters", *(t.name for t in others)])
            raise AbeleError(f"The function takes ({wanted}), but was given {len(inputs)} inputs.")
        given = dict(zip(others, inputs, strict=True)) | {t: _leaf(parameters, n) for t, n in names.items()}
        outputs = run(*(_fitted(given[t], t, names.get(t, t.name)) for t in signature))[:results]
        return outputs[0] if results == 1 else outputs

    return function, _nested(values)


def _build(
    module: Any, specs: tuple[Any, ...], options: Mapping[str, Any]
) -> popxl.Graph | GraphWithNamedArgs:
    arguments, keywords = [_as_spec(spec) for spec in specs], {k: _as_spec(v) for k, v in options.items()}
    ir = None
    # A module may hold replica groupings of the Ir that it was made in.
    with contextlib.suppress(RuntimeError):
        ir = popxl.gir()
    with (ir or popxl.Ir()).main_graph:
        if isinstance(module, Module):
            return module.create_graph(*arguments, **keywords)[1]
        return popxl.gir().create_graph(module, *arguments, **keywords)


def _as_spec(argument: Any) -> Any:
    if type(argument) in (list, tuple):
        return type(argument)(map(_as_spec, argument))
    is_array = hasattr(argument, "shape") and hasattr(argument, "dtype")
    # A NumPy number is a setting, as a Python one is.
    if not is_array or isinstance(argument, popxl.Tensor | popxl.TensorSpec | np.generic):
        return argument
    dtype = jax.dtypes.canonicalize_dtype(popxl.dtype.as_dtype(argument.dtype).as_numpy())
    return popxl.TensorSpec(tuple(argument.shape), popxl.dtype.as_dtype(dtype))


def _first_value(graph: GraphWithNamedArgs, name: str, t: popxl.Tensor) -> Any:
    if name not in graph.variable_factories:
        return jax.ShapeDtypeStruct(t.shape, t.dtype.on_device)
    return graph.variable_factories[name].next_data().view(t.dtype.on_device)


def _nested(values: Mapping[str, Any]) -> Parameters:
    tree: Parameters = {}
    for name, value in values.items():
        *parents, last = name.split(".")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = value if isinstance(value, jax.ShapeDtypeStruct) else jnp.array(value)
    return tree


def _leaf(parameters: Parameters, name: str) -> Any:
    node = parameters
    for part in name.split("."):
        if not isinstance(node, Mapping) or part not in node:
            raise AbeleError(f"The parameters have no {name}.")
        node = node[part]
    return node


def _fitted(value: Any, t: popxl.Tensor, name: str) -> jax.Array:
    """Floats are converted, so that float32 master weights can serve a float16 graph."""
    array, dtype = jnp.asarray(value), t.dtype.on_device
    if array.shape != t.shape:
        raise AbeleError(
            f"{name} has the shape {array.shape}, but the graph was built for {t.shape}. Add a batch axis "
            "with jax.vmap, or call to_jax again for another shape."
        )
    if jnp.issubdtype(array.dtype, jnp.inexact) and not jnp.issubdtype(dtype, jnp.inexact):
        raise AbeleError(f"{name} must be {t.dtype.name}, not {array.dtype}.")
    return array.astype(dtype)
