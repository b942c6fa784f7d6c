"""Turning a Python function into a graph."""

import inspect
import re
import typing
from collections.abc import Callable, Iterable
from typing import Any

from popxl.module import Module
from popxl.tensor import Tensor, TensorByRef, TensorSpec, graph_input, graph_output


def graph_name(fn: Callable[..., Any]) -> str:
    """The base of the name of a graph that is traced from `fn`."""
    name = getattr(type(fn) if isinstance(fn, Module) else fn, "__qualname__", None)
    if name is None or not callable(fn):
        raise TypeError(f"A graph is made from a function or a popxl.Module, not from {type(fn).__name__}.")
    return name.replace(".<locals>", "")


def bind(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> inspect.BoundArguments:
    """Match arguments with the parameters of `fn`, or of its `build`, and fill in the defaults."""
    signature = inspect.signature(fn.build if isinstance(fn, Module) else fn)
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ValueError(f"The arguments do not match {graph_name(fn)}{signature}: {error}.") from None
    bound.apply_defaults()
    return bound


def trace(fn: Callable[..., Any], bound: inspect.BoundArguments) -> None:
    """Run `fn` in the current graph, with its tensor arguments as inputs and its results as outputs."""
    for name, argument in bound.arguments.items():
        bound.arguments[name] = _as_inputs(bound.signature.parameters[name], argument)
    result = fn(*bound.args, **bound.kwargs)
    if result is None:
        return
    outputs = list(result) if isinstance(result, Iterable) and not isinstance(result, str) else [result]
    if not all(isinstance(output, Tensor) for output in outputs):
        raise ValueError(
            f"{graph_name(fn)} must return a Tensor, a sequence of them or None, not {result!r}."
        )
    for output in outputs:
        graph_output(output)


def _as_inputs(parameter: inspect.Parameter, argument: Any) -> Any:
    def new_input(like: Tensor | TensorSpec, name: str) -> Tensor:
        return graph_input(like.shape, like.dtype, name, _is_by_ref(parameter.annotation), like.meta_shape)

    if isinstance(argument, Tensor | TensorSpec):
        return new_input(argument, parameter.name)
    if parameter.kind is parameter.VAR_KEYWORD and _holds_tensors(parameter, argument.values()):
        return {key: new_input(value, key) for key, value in argument.items()}
    if isinstance(argument, list | tuple) and _holds_tensors(parameter, argument):
        return [new_input(item, f"{parameter.name}_{index}") for index, item in enumerate(argument)]
    return argument


def _holds_tensors(parameter: inspect.Parameter, items: Iterable[Any]) -> bool:
    kinds = {isinstance(item, Tensor | TensorSpec) for item in items}
    if len(kinds) > 1:
        raise TypeError(
            f"The argument `{parameter.name}` mixes tensors with other values. Pass them separately."
        )
    return kinds == {True}


def _is_by_ref(annotation: Any) -> bool:
    if isinstance(annotation, typing.ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str):
        return re.search(r"\bTensorByRef\b", annotation) is not None
    return annotation is TensorByRef or any(map(_is_by_ref, typing.get_args(annotation)))
