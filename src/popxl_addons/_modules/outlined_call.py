"""Building, differentiating and calling a submodule's graph in one step."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias

from popxl import Tensor
from popxl_addons._modules.module_state import CalledGraphGradients, ModuleState
from popxl_addons.graph import GraphWithNamedArgs
from popxl_addons.graph_cache import bound_arguments
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.variable_factory import NamedVariableFactories

AutodiffMode: TypeAlias = Literal["auto", "autodiff", "build_grad", "none"]
ChooseTensors: TypeAlias = Callable[[GraphWithNamedArgs], Iterable[Tensor]]


class Caller(Protocol):
    """What a call needs of the module that makes it."""

    @property
    def called_graphs_grad_info(self) -> CalledGraphGradients: ...

    def add_variable_inputs(self, name: str | int, variable_f: NamedVariableFactories) -> NamedTensors: ...


class Callee(Protocol):
    """What a call needs of the module that is called."""

    @property
    def _module_state(self) -> ModuleState: ...

    @property
    def implements_grad_graph(self) -> bool: ...

    def create_graph(
        self, *args: Any, **kwargs: Any
    ) -> tuple[NamedVariableFactories, GraphWithNamedArgs]: ...

    def build(self, *args: Any, **kwargs: Any) -> Any: ...


@dataclass(eq=False)
class OutlinedCall:
    """What `Module.call_module` returns. Calling it sets `graph`, `var_factories` and the output count."""

    _parent: Caller
    _child: Callee
    _name: str | int
    _autodiff: AutodiffMode
    _grads_provided: ChooseTensors | None
    _grads_required: ChooseTensors | None
    graph: GraphWithNamedArgs | None = field(default=None, init=False)
    var_factories: NamedVariableFactories | None = field(default=None, init=False)
    n_outputs_pre_autodiff: int | None = field(default=None, init=False)

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        factories, graph = self._child.create_graph(*args, **kwargs)
        # A cached graph may have gained outputs since it was built, by being differentiated.
        cached = self._child._module_state.cached_builds.get(graph.graph)
        output_count = cached.output_count if cached else len(graph.graph.outputs)
        self.graph, self.var_factories, self.n_outputs_pre_autodiff = graph, factories, output_count
        variables = self._parent.add_variable_inputs(self._name, factories)
        self._differentiate(graph, output_count)
        return graph.bind(variables).call(*graph_arguments(self._child, args, kwargs))[:output_count]

    def _differentiate(self, graph: GraphWithNamedArgs, output_count: int) -> None:
        if self._autodiff == "none" or (self._autodiff == "auto" and not self._child.implements_grad_graph):
            return
        gradients = self._parent.called_graphs_grad_info
        if graph.graph not in gradients:
            provided = self._grads_provided(graph) if self._grads_provided else None
            if provided is None and output_count < len(graph.graph.outputs):
                provided = graph.graph.outputs[:output_count]
            required = self._grads_required(graph) if self._grads_required else None
            gradients.add(graph, graph.autodiff(provided, required, method=self._autodiff))


def graph_arguments(module: Callee, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    """The arguments that became inputs of the module's graph, in the order of those inputs."""
    parameters = inspect.signature(module.build).parameters
    for name, value in bound_arguments(module.build, *args, **kwargs).items():
        if parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
            value = list(value.values())
        yield from (
            t for t in (value if isinstance(value, list | tuple) else [value]) if isinstance(t, Tensor)
        )
