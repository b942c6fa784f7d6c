"""Hand-written gradients: what `build` saves for `build_grad`, and the graph traced from that."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import popxl
from popxl import Tensor, extend
from popxl.transforms import GradGraphInfo
from popxl_addons.graph import GraphWithNamedArgs
from popxl_addons.utils import duplicate_items

# Programs match this wording, although the method is `build_grad`.
_ONLY_IN_BUILD_GRAD = "within the `build_graph` method, that is, in this module's `build_grad`."


class Aux:
    """Values that `build` saves by key. A tensor that `build_grad` reads becomes an input of its graph."""

    def __init__(self, saved: Mapping[Any, Any] | None = None, grad_graph: popxl.Graph | None = None) -> None:
        self._saved = dict(saved or {})
        self._grad_graph = grad_graph
        self._inputs: dict[Any, Tensor] = {}

    def __setitem__(self, key: Any, value: Any) -> None:
        self._saved[key] = value

    def __contains__(self, key: Any) -> bool:
        return key in self._saved

    def __getitem__(self, key: Any) -> Any:
        if self._grad_graph is None:
            raise RuntimeError(f"With `aux`, you can only get items {_ONLY_IN_BUILD_GRAD}")
        value = self._saved[key]
        if not isinstance(value, Tensor) or value in self._grad_graph:
            return value
        if key not in self._inputs:
            with self._grad_graph:
                self._inputs[key] = popxl.graph_input(name=str(key), **value.spec)
        return self._inputs[key]


class VariableGradients:
    """The gradients that `build_grad` gives for variables, by flat name."""

    def __init__(self, variables: Mapping[str, Tensor] | None = None) -> None:
        self._variables = variables
        self._gradients: dict[str, Tensor] = {}

    def __contains__(self, name: str | int) -> bool:
        return str(name) in self._gradients

    def __getitem__(self, name: str | int) -> Tensor:
        if self._variables is None:
            raise RuntimeError(f"With `var_grad`, you can only get items {_ONLY_IN_BUILD_GRAD}")
        return self._gradients[str(name)]

    def __setitem__(self, name: str | int, gradient: Tensor) -> None:
        if self._variables is None:
            raise RuntimeError(f"With `var_grad`, you can only set items {_ONLY_IN_BUILD_GRAD}")
        if not isinstance(gradient, Tensor):
            raise TypeError(f"Not a tensor: var_grad[{name!r}] is given {type(gradient).__name__}.")
        variable = self._variables.get(str(name))
        if variable is None:
            raise KeyError(f"Not a variable: {name!r}. The module has {list(self._variables)}.")
        if not _same_shape(gradient, variable):
            raise ValueError(
                f"Shape or meta-shape of Tensor does not match variable. {name} is {variable.spec}, "
                f"and its gradient is {gradient.spec}."
            )
        self._gradients[str(name)] = gradient


def trace_gradient(
    forward: GraphWithNamedArgs,
    build_grad: Callable[..., Any],
    lend: Callable[[Aux, VariableGradients], None],
    grads_provided: Iterable[Tensor] | None,
    grads_required: Iterable[Tensor] | None,
) -> GradGraphInfo:
    """Trace `build_grad`, after passing `lend` the containers that it is to use.

    The forward graph gains the saved tensors as outputs, but only if everything succeeds.
    """
    graph = forward.graph
    provided = _chosen(grads_provided, graph.outputs, "grads_provided", "output")
    required = _chosen(grads_required, graph.inputs, "grads_required", "input")
    _check_signature(build_grad, len(provided))
    saved = {key: value for key, value in forward._aux.items() if isinstance(value, Tensor)}
    if foreign := [key for key, t in saved.items() if t not in graph]:
        raise ValueError(f"The tensors saved in `aux` as {foreign} are not in {graph}.")
    variables = forward.args.named_tensors
    names = {t: name for name, t in variables.items()}
    plain = [t for t in required if t not in names]
    weights = [t for t in required if t in names]
    read: list[Tensor] = []

    @functools.wraps(build_grad)
    def traced(*gradients: Tensor) -> list[Tensor]:
        aux, var_grad = Aux(forward._aux, popxl.gcg()), VariableGradients(variables)
        lend(aux, var_grad)
        result = build_grad(*gradients)
        if missing := [names[t] for t in weights if names[t] not in var_grad]:
            raise RuntimeError(f"Not all variable gradients have been specified. `var_grad` lacks {missing}.")
        returned = [result] if isinstance(result, Tensor) else list(result or ())
        _check_returned(returned, plain)
        read.extend(saved[key] for key in aux._inputs)
        return returned + [var_grad[names[t]] for t in weights]

    grad_graph = graph.ir.create_graph(traced, *(t.spec for t in provided))
    with graph:
        for t in saved.values():
            popxl.graph_output(t)
    return extend.grad_graph_info(
        grad_graph,
        graph,
        [extend.connection(t, is_gradient=i < len(provided)) for i, t in enumerate(provided + read)],
        [extend.connection(t, is_gradient=True) for t in plain + weights],
    )


def _chosen(given: Iterable[Tensor] | None, among: Sequence[Tensor], label: str, role: str) -> list[Tensor]:
    if given is None:
        return list(among)
    chosen = list(given)
    if foreign := [t for t in chosen if t not in among]:
        raise ValueError(f"A Tensor specified in `{label}` is not a {role} of `fwd_graph`: {foreign}.")
    if repeated := duplicate_items(chosen):
        raise ValueError(f"`{label}` has duplicates: {repeated}.")
    return chosen


def _check_signature(build_grad: Callable[..., Any], provided: int) -> None:
    signature = inspect.signature(build_grad)
    if any(p.kind not in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in signature.parameters.values()):
        raise TypeError(
            "The `build_grad` method signature must only have a fixed number of positional parameters as "
            f"inputs. It is {signature}."
        )
    try:
        signature.bind(*range(provided))
    except TypeError:
        raise ValueError(
            f"The {provided} gradients provided do not match the signature of `build_grad`, {signature}."
        ) from None


def _check_returned(returned: Sequence[Any], required: Sequence[Tensor]) -> None:
    counts = f"`build_grad` returned {len(returned)} gradients for {[t.name for t in required]}."
    if len(returned) > len(required):
        raise RuntimeError(
            f"Too many outputs in the grad graph: {counts} Those of variables go in `var_grad`."
        )
    if len(returned) < len(required):
        raise RuntimeError(f"Not all forward graph inputs have been specified: {counts}")
    for position, (gradient, t) in enumerate(zip(returned, required, strict=True)):
        if not isinstance(gradient, Tensor):
            raise ValueError(f"`build_grad` must return Tensors, but returned {gradient!r} for {t.name}.")
        if not _same_shape(gradient, t):
            raise ValueError(
                f"Shape or meta-shape of output Tensor at position {position} does not match the forward "
                f"input: {t.name} is {t.spec}, and its gradient is {gradient.spec}."
            )


def _same_shape(a: Tensor, b: Tensor) -> bool:
    return (a.shape, a.meta_shape) == (b.shape, b.meta_shape)
