"""Modules that declare their own variables."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, Self, get_args

import popxl
from popxl import ReplicaGrouping, Tensor, extend
from popxl_addons._building.initial_values import Source
from popxl_addons._modules.declared_gradients import create_grad_graph_info
from popxl_addons._modules.gradient_tracing import Aux, VariableGradients, trace_gradient
from popxl_addons._modules.module_state import Built, CalledGraphGradients, ModuleState
from popxl_addons._modules.outlined_call import AutodiffMode, ChooseTensors, OutlinedCall
from popxl_addons.graph import GraphWithNamedArgs
from popxl_addons.graph_cache import GraphCache
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.utils import overrides
from popxl_addons.variable_factory import (
    NamedVariableFactories,
    VariableFactory,
    add_replica_sharded_variable_input,
    add_variable_input,
)

__all__ = ["Module", "NameScopeMeta", "create_grad_graph_info"]

_InliningMode = Literal["error", "warning", "none"]


class NameScopeMeta(type):
    """Makes the `build` of each module class run in the module's name scope, however it is called."""

    def __new__(cls, name: str, bases: tuple[type, ...], dct: dict[str, Any], **kwargs: Any) -> NameScopeMeta:
        if inspect.isfunction(dct.get("build")):
            dct = dct | {"build": _scoped(dct["build"])}
        return super().__new__(cls, name, bases, dct, **kwargs)


def _scoped(build: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(build)
    def scoped(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        with self._module_state.building():
            return build(self, *args, **kwargs)

    return scoped


class Module(popxl.Module, metaclass=NameScopeMeta):
    """A piece of a model. Its `build` adds ops, and declares the variables that they need.

    Calling a module builds it inline; `create_graph` gives it a graph of its own. A module that is
    assigned to an attribute of another has its variables listed under that attribute's name.

    Args:
        cache: Whether `create_graph` reuses its graph when the arguments are alike.
        grad_inlining_error: What to do if a module with a `build_grad` is built inline, where that
            method would not be used.
    """

    def __init__(self, cache: Any = False, grad_inlining_error: _InliningMode = "error") -> None:
        if cache and self.implements_grad_graph:
            raise ValueError("You cannot use graph caching if you have implemented `build_grad`.")
        if grad_inlining_error not in (modes := get_args(_InliningMode)):
            raise ValueError(f"grad_inlining_error should be one of {modes}, not {grad_inlining_error!r}.")
        self._module_state.cache = GraphCache() if cache else None
        self._module_state.grad_inlining_error = grad_inlining_error

    # Made on first use, because subclasses may skip `super().__init__()`.
    @functools.cached_property
    def _module_state(self) -> ModuleState:
        return ModuleState()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        state = self._module_state
        if self.implements_grad_graph and not state.is_outlining and state.grad_inlining_error != "none":
            message = (
                f"`build_grad` has been implemented for {type(self).__name__}, but is not used when the "
                "module is built inline. Use `call_module` or `create_graph`."
            )
            if state.grad_inlining_error == "error":
                raise RuntimeError(message)
            warnings.warn(message, UserWarning, stacklevel=2)
        return self.build(*args, **kwargs)

    def create_graph(self, *args: Any, **kwargs: Any) -> tuple[NamedVariableFactories, GraphWithNamedArgs]:
        """Trace `build` into a new graph, as `Ir.create_graph` does.

        Returns factories for the variables that it declared, and the graph, whose `args` are the inputs
        for them. The module then forgets those variables, and can be built again.
        """
        graph, built = self._trace(args, kwargs)
        if self.implements_grad_graph:
            extend.require_supplied_gradient(graph)
        outlined = GraphWithNamedArgs(
            graph, built.inputs.copy(), None, self, built.aux, built.called_gradients
        )
        outlined.variable_factories = built.factories.copy()
        return built.factories.copy(), outlined

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[popxl.Graph, Built]:
        state = self._module_state
        state.is_outlining = True
        try:
            graph = (state.cache or popxl.gir()).create_graph(self, *args, **kwargs)
            built = state.cached_builds.get(graph) or state.snapshot(graph)
            if state.cache:
                state.cached_builds[graph] = built
                # The enclosing modules have not seen these if no `build` ran.
                for forward, gradient in built.called_gradients.items():
                    state.called_gradients.add(forward, gradient)
            return graph, built
        finally:
            state.is_outlining = False
            state.forget()

    def call_module(
        self,
        module: Module,
        name: str | int | None = None,
        autodiff: AutodiffMode = "auto",
        grads_provided: ChooseTensors | None = None,
        grads_required: ChooseTensors | None = None,
    ) -> OutlinedCall:
        """A function that calls `module` through a graph of its own, and returns a tuple of its outputs.

        The variables are added under `name`, by default that of the module's class. If the module has
        a `build_grad`, or `autodiff` names a method, the graph is differentiated too, and that gradient
        is used when this module is. `grads_provided` and `grads_required` take the new graph.
        """
        if autodiff not in (modes := get_args(AutodiffMode)):
            raise ValueError(f"autodiff must be one of {modes}, not {autodiff!r}.")
        name = type(module).__name__ if name is None else name
        return OutlinedCall(self, module, name, autodiff, grads_provided, grads_required)

    def build_grad(self, *args: Any, **kwargs: Any) -> Any:
        """Override this to write the gradient by hand, with one parameter for each output's gradient.

        It reads what `build` saved in `aux`, puts the gradients of variables in `var_grad`, and returns
        those of the other required inputs.
        """
        raise NotImplementedError(f"{type(self).__name__} has no `build_grad`.")

    @property
    def implements_grad_graph(self) -> bool:
        """Whether the class overrides `build_grad`."""
        return overrides(type(self), Module, "build_grad")

    @property
    def aux(self) -> Aux:
        """Tensors and other values that `build` saves, by key, for `build_grad` to read."""
        return self._module_state.aux

    @property
    def var_grad(self) -> VariableGradients:
        """Where `build_grad` puts the gradient of each variable, by flat name."""
        return self._module_state.var_grad

    @property
    def called_graphs_grad_info(self) -> CalledGraphGradients:
        """The gradients of the graphs that `build` calls. `add(forward, gradient)` records one."""
        return self._module_state.called_gradients

    def create_grad_graph(
        self,
        fwd_graph: GraphWithNamedArgs,
        grads_provided: Iterable[Tensor] | None = None,
        grads_required: Iterable[Tensor] | None = None,
    ) -> GraphWithNamedArgs:
        """Trace `build_grad` into the gradient of `fwd_graph`, which gains the `aux` tensors as outputs.

        The inputs are the gradients provided, then the `aux` tensors in the order read. The outputs
        are the tensors returned, then the gradients of the required variables.
        """
        if not self.implements_grad_graph:
            raise NotImplementedError(f"{type(self).__name__} has no `build_grad`; use `autodiff`.")
        state = self._module_state
        try:
            info = trace_gradient(fwd_graph, self.build_grad, state.lend, grads_provided, grads_required)
        finally:
            state.lend(Aux(), VariableGradients())
        return GraphWithNamedArgs.from_grad_graph(info)

    def add_variable_input(
        self,
        name: str,
        data_iter: Source,
        dtype: popxl.dtype | None = None,
        by_ref: bool = False,
        replica_grouping: ReplicaGrouping | None = None,
        overwrite: bool = False,
    ) -> Tensor:
        """Declare a variable, as for a `VariableFactory`, and return the graph input that stands for it.

        A dotted name nests. A second name with the same first part needs `overwrite`.
        """
        tensor, factory = add_variable_input(str(name), data_iter, dtype, by_ref, replica_grouping)
        self._register(name, factory, tensor, overwrite)
        return tensor

    def add_replica_sharded_variable_input(
        self,
        name: str,
        data_iter: Source,
        dtype: popxl.dtype | None = None,
        by_ref: bool = False,
        replica_grouping: ReplicaGrouping | None = None,
        shard_over: int | None = None,
    ) -> Tensor:
        """As `add_variable_input`, but the input is one of `shard_over` flat shards of the variable."""
        tensor, factory = add_replica_sharded_variable_input(
            str(name), data_iter, dtype, by_ref, replica_grouping, shard_over
        )
        self._register(name, factory, tensor)
        return tensor

    def add_variable_factory(self, variable_f: VariableFactory, name: str | int | None = None) -> Tensor:
        """Declare a variable from an existing factory, under `name` or else the factory's own."""
        name = variable_f.name if name is None else name
        if name is None:
            raise ValueError("The factory has no name, so `add_variable_factory` must be given one.")
        tensor = variable_f.create_input()
        self._register(name, variable_f, tensor)
        return tensor

    def add_variable_inputs(
        self, name: str | int, variable_f: NamedVariableFactories, overwrite: bool = False
    ) -> NamedTensors:
        """Declare a whole tree of variables under `name`. Returns their inputs, ready for `bind`."""
        inputs = NamedTensors.from_dict({key: f.create_input() for key, f in variable_f.to_dict().items()})
        self._register(name, variable_f.copy(), inputs.copy(), overwrite)
        return inputs

    def _register(self, name: str | int, factories: Any, inputs: Any, overwrite: bool = False) -> None:
        self._module_state.factories.insert(name, factories, overwrite)
        self._module_state.inputs.insert(name, inputs, overwrite)

    def set_name_scope(self, name: str | None) -> None:
        """Run `build` in `popxl.name_scope(name)`, instead of in that of the attribute that holds it."""
        self._module_state.name_scope = name

    def __setattr__(self, key: str, value: Any) -> None:
        if isinstance(value, Module):
            self._module_state.link(key, value._module_state)
            value.set_name_scope(key)
        super().__setattr__(key, value)

    @classmethod
    def from_list(cls, sub_modules: Iterable[Module]) -> Self:
        """A module that holds these as "0", "1", ..., and that can be indexed and iterated over."""
        container = cls()
        modules = list(sub_modules)
        for index, module in enumerate(modules):
            setattr(container, str(index), module)
        container._module_state.list_length = len(modules)
        return container

    @classmethod
    def from_variable_factories(cls, inputs: Iterable[VariableFactory]) -> Self:
        """A module that holds a new input of the current graph for each factory, as "0", "1", ...."""
        container = cls()
        for index, factory in enumerate(inputs):
            setattr(container, str(index), container.add_variable_factory(factory, index))
        return container

    def get(self, key: str | int) -> Any:
        """The attribute named `key`, which may be a number."""
        return getattr(self, str(key))

    def __getitem__(self, item: str | int) -> Any:
        return self.get(item)

    def __iter__(self) -> Iterator[Any]:
        length = self._module_state.list_length
        if length is None:
            raise AttributeError("Only a module that was made by `Module.from_list` can be iterated over.")
        return map(self.get, range(length))
