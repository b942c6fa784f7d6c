"""What a module gathers while it builds, and its links to its submodules."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

import popxl
from popxl.transforms import GradGraphInfo
from popxl_addons._building.differentiation import plain_grad_infos
from popxl_addons._modules.gradient_tracing import Aux, VariableGradients
from popxl_addons.graph_cache import GraphCache
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.variable_factory import NamedVariableFactories

# The modules whose `build` is running on this thread, outermost first.
_building: ContextVar[tuple[ModuleState, ...]] = ContextVar("building", default=())


class CalledGraphGradients(dict[popxl.Graph, GradGraphInfo]):
    """The gradients of the graphs that a module calls."""

    def add(self, fwd: Any, grad: Any) -> None:
        """Record `grad` as the gradient of `fwd`, here and in every module that is being built."""
        for pairs in (self, *(state.called_gradients for state in _building.get())):
            pairs.update(plain_grad_infos({fwd: grad}))


class Built(NamedTuple):
    """What one build left behind."""

    factories: NamedVariableFactories
    inputs: NamedTensors
    aux: dict[Any, Any]
    called_gradients: dict[popxl.Graph, GradGraphInfo]
    output_count: int


class ModuleState:
    def __init__(self) -> None:
        self.name_scope: str | None = None
        self.grad_inlining_error = "error"
        self.cache: GraphCache | None = None
        self.cached_builds: dict[popxl.Graph, Built] = {}
        self.is_outlining = False
        self.list_length: int | None = None
        # A parent holds these two trees by reference, so they are only ever changed in place.
        self.factories = NamedVariableFactories()
        self.inputs = NamedTensors()
        self.called_gradients = CalledGraphGradients()
        self.aux, self.var_grad = Aux(), VariableGradients()
        self._children: dict[str, ModuleState] = {}
        self._linked_in_build: set[str] = set()
        self._linked_in_earlier_build: set[str] = set()

    @contextmanager
    def building(self) -> Iterator[None]:
        """Run a `build` method, in this module's name scope."""
        # A `build` that calls its base class's is already in the scope.
        is_scoped = self.name_scope and self not in _building.get()
        token = _building.set((*_building.get(), self))
        try:
            with popxl.name_scope(str(self.name_scope)) if is_scoped else nullcontext():
                yield
        finally:
            _building.reset(token)

    def link(self, key: str, child: ModuleState) -> None:
        """Show the variables of `child`, present and future, under `key`."""
        if child._contains(self):
            raise ValueError(f"The module assigned to {key!r} contains the one that it is assigned to.")
        if key in self._linked_in_earlier_build:
            self._linked_in_earlier_build.remove(key)
            del self._children[key]
            self.factories.pop(key)
            self.inputs.pop(key)
        self.factories.insert(key, child.factories)
        self.inputs.insert(key, child.inputs)
        self._children[key] = child
        if self in _building.get():
            self._linked_in_build.add(key)

    def snapshot(self, graph: popxl.Graph) -> Built:
        """A copy of what was gathered while `graph` was traced."""
        gradients = {g: info for g, info in self.called_gradients.items() if g.ir is graph.ir}
        return Built(
            self.factories.copy(), self.inputs.copy(), dict(self.aux._saved), gradients, len(graph.outputs)
        )

    def lend(self, aux: Aux, var_grad: VariableGradients) -> None:
        """Make these the module's `aux` and `var_grad`."""
        self.aux, self.var_grad = aux, var_grad

    def forget(self) -> None:
        """Drop all that was gathered, here and in submodules, and keep the links between them."""
        self.factories._map = {key: child.factories for key, child in self._children.items()}
        self.inputs._map = {key: child.inputs for key, child in self._children.items()}
        self.called_gradients.clear()
        self.lend(Aux(), VariableGradients())
        self._linked_in_earlier_build = set(self._linked_in_build)
        for child in self._children.values():
            child.forget()

    def _contains(self, other: ModuleState) -> bool:
        return self is other or any(child._contains(other) for child in self._children.values())
