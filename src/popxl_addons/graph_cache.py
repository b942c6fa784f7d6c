"""Reusing a graph when a function is traced again with like arguments."""

import functools
import inspect
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from numbers import Number
from typing import Any

import popxl
from popxl import ops
from popxl_addons.graph import BoundGraph, GraphWithNamedArgs

__all__ = ["GraphCache", "argument_hash", "bound_arguments", "function", "get_function_hash", "tensor_hash"]


class GraphCache:
    """Graphs by what they were traced from."""

    def __init__(self) -> None:
        # Each Ir owns its graphs, and a cache must not keep an Ir and its weights alive.
        self._graphs: weakref.WeakValueDictionary[Hashable, popxl.Graph] = weakref.WeakValueDictionary()

    def create_graph(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> popxl.Graph:
        """`Ir.create_graph`, or the earlier graph if the Ir, `hash(fn)`, placement and arguments agree.

        Tensors agree if their specs do, and containers if their elements do. Any other argument must
        be hashable.
        """
        key = _call_key(fn, args, kwargs)
        graph = self._graphs.get(key)
        if graph is None:
            graph = self._graphs[key] = popxl.gir().create_graph(fn, *args, **kwargs)
        return graph


def function(fn: Callable[..., Any]) -> Callable[..., tuple[popxl.Tensor, ...]]:
    """Decorate a function of tensors so that it calls one graph for each set of specs. It returns a tuple."""
    cache = GraphCache()

    @functools.wraps(fn)
    def outlined(*tensors: popxl.Tensor) -> tuple[popxl.Tensor, ...]:
        return ops.call(cache.create_graph(fn, *tensors), *tensors)

    return outlined


def bound_arguments(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    """The value of each parameter of `fn`, or of a module's `build`, in order and with defaults filled in."""
    signature = inspect.signature(fn.build if isinstance(fn, popxl.Module) else fn)
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ValueError(f"The arguments do not match the signature {signature}: {error}.") from None
    bound.apply_defaults()
    return bound.arguments


def tensor_hash(t: popxl.Tensor | popxl.TensorSpec) -> int:
    """A hash of the shape, dtype and meta shape."""
    return hash(_key(t))


def argument_hash(arg: Any) -> int:
    """A hash that is equal for arguments that a `GraphCache` treats alike."""
    return hash(_key(arg))


def get_function_hash(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> int:
    """A hash that is equal for calls that share a graph in a `GraphCache`."""
    return hash(_call_key(fn, args, kwargs))


@dataclass(frozen=True)
class _ByHash:
    digest: int
    # A hash may be an address, which another object could take over if this one were freed.
    owner: object = field(compare=False)


def _call_key(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    context = popxl.context.get_current_context()
    arguments = _key(bound_arguments(fn, *args, **kwargs))
    return popxl.gir().id, _ByHash(hash(fn), fn), context.ipu_id, context.io_tile_set, arguments


def _key(arg: Any) -> Hashable:
    if isinstance(arg, popxl.Tensor | popxl.TensorSpec):
        return popxl.Tensor, tuple(arg.shape), arg.dtype, tuple(arg.meta_shape or ())
    if isinstance(arg, tuple | list):
        return tuple, *map(_key, arg)
    if isinstance(arg, dict):
        return dict, *map(_key, arg.items())
    if isinstance(arg, GraphWithNamedArgs):
        return GraphWithNamedArgs, arg.graph.id
    if isinstance(arg, BoundGraph):
        return BoundGraph, arg.graph.id, frozenset((inner.id, outer.id) for inner, outer in arg.args.items())
    digest = hash(arg)
    if type(arg).__eq__ is object.__eq__:
        return _ByHash(digest, arg)
    # The kind comes first, because some of PopXL's classes refuse to be compared with others.
    kind: type = Number if isinstance(arg, Number) else type(arg)
    return kind, arg
