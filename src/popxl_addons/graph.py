"""Graphs whose inputs can be filled by name, and ahead of the call."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Literal, Protocol, Self

import popxl
from popxl import Tensor, extend, ops
from popxl.ops.calls import CallSiteInfo
from popxl.transforms import GradGraphInfo
from popxl_addons._building.differentiation import differentiate, plain_grad_infos
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.variable_factory import NamedVariableFactories

__all__ = ["BoundGraph", "GraphWithNamedArgs"]


class GradientSource(Protocol):
    """What a graph asks of the module that it was traced from."""

    @property
    def implements_grad_graph(self) -> bool: ...

    def create_grad_graph(
        self,
        fwd_graph: GraphWithNamedArgs,
        grads_provided: Iterable[Tensor] | None,
        grads_required: Iterable[Tensor] | None,
    ) -> GraphWithNamedArgs: ...


class BoundGraph:
    """A graph, with `args`: the caller's tensors for some of its inputs.

    Attributes:
        source: The graph with named arguments whose `bind` made this, if one did.
    """

    source: GraphWithNamedArgs | None = None

    def __init__(self, graph: popxl.Graph, args: Mapping[Tensor, Tensor] | None = None) -> None:
        self.graph = graph
        self.args = dict(args or {})

    def bind(self, args: Mapping[Tensor, Tensor]) -> BoundGraph:
        """The same graph with these bindings too, which override the old ones."""
        bound = BoundGraph(self.graph, {**self.args, **args})
        bound.source = self.source
        return bound

    def call(self, *targs: Any, args: Mapping[Tensor, Any] | None = None) -> tuple[Tensor, ...]:
        """Call the graph. `targs` fill its inputs from the first, and `args` and the bindings the rest."""
        return self.call_with_info(*targs, args=args).outputs

    def call_with_info(self, *targs: Any, args: Mapping[Tensor, Any] | None = None) -> CallSiteInfo:
        """As `call`, but return the call site."""
        return ops.call_with_info(self.graph, *targs, inputs_dict={**self.args, **(args or {})})

    def subgraph_io_map(
        self,
        *targs: Tensor | Iterable[Tensor],
        args: Mapping[Tensor, Tensor] | None = None,
        outs: Iterable[Tensor] | Mapping[Tensor, Tensor] | None = None,
    ) -> dict[Tensor, Tensor]:
        """The graph's inputs, as `call` would fill them, and its outputs, paired with `outs`."""
        passed = [t for arg in targs for t in (arg if isinstance(arg, list | tuple) else [arg])]
        if not isinstance(outs, Mapping):
            outs = dict(zip(self.graph.outputs, outs or (), strict=False))
        return {**dict(zip(self.graph.inputs, passed, strict=False)), **self.args, **(args or {}), **outs}


class GraphWithNamedArgs:
    """A graph, with `args`: a tree that names some of its inputs, usually those for variables.

    Attributes:
        called_graphs_grad_info: The gradients that differentiation uses for graphs that this one calls.
        autodiff_applied: Whether the `autodiff` method has succeeded.
        variable_factories: Those of `args`, if a module's `create_graph` made this.
    """

    def __init__(
        self,
        graph: popxl.Graph,
        args: NamedTensors | None = None,
        grad_graph_info: GradGraphInfo | None = None,
        from_module: GradientSource | None = None,
        aux: Mapping[Any, Any] | None = None,
        called_graphs_grad_info: Mapping[Any, Any] | None = None,
    ) -> None:
        self.graph = graph
        self.args = args or NamedTensors()
        self.called_graphs_grad_info = plain_grad_infos(called_graphs_grad_info)
        self.autodiff_applied = False
        self.variable_factories = NamedVariableFactories()
        self._grad_graph_info = grad_graph_info
        self._from_module = from_module
        self._aux = dict(aux or {})

    @classmethod
    def from_grad_graph(cls, grad_graph_info: GradGraphInfo, args: NamedTensors | None = None) -> Self:
        """The gradient graph that `grad_graph_info` describes."""
        return cls(grad_graph_info.graph, args, grad_graph_info)

    @property
    def grad_graph_info(self) -> GradGraphInfo:
        """How this graph connects to the one that it is the gradient of."""
        if self._grad_graph_info is None:
            raise AttributeError(f"{self.graph} is not a gradient graph, so it has no `grad_graph_info`.")
        return self._grad_graph_info

    @grad_graph_info.setter
    def grad_graph_info(self, info: GradGraphInfo) -> None:
        self._grad_graph_info = info

    def bind(self, args: NamedTensors | None = None) -> BoundGraph:
        """Fill each named input with the tensor of the same flat name, where `args` has one."""
        bound = BoundGraph(self.graph, self.args.to_mapping(args or NamedTensors()))
        bound.source = self
        return bound

    def call(self, *targs: Any, args: Mapping[Tensor, Any] | None = None) -> tuple[Tensor, ...]:
        """`BoundGraph.call`, with nothing bound."""
        return self.bind().call(*targs, args=args)

    def call_with_info(self, *targs: Any, args: Mapping[Tensor, Any] | None = None) -> CallSiteInfo:
        """`BoundGraph.call_with_info`, with nothing bound."""
        return self.bind().call_with_info(*targs, args=args)

    def copy(self) -> GraphWithNamedArgs:
        """A wrapper of the same graph, with its own `args` and no link to a module."""
        return GraphWithNamedArgs(
            self.graph,
            self.args.copy(),
            self._grad_graph_info,
            called_graphs_grad_info=self.called_graphs_grad_info,
        )

    def autodiff(
        self,
        grads_provided: Iterable[Tensor] | None = None,
        grads_required: Iterable[Tensor] | None = None,
        called_graphs_grad_info: Mapping[Any, Any] | None = None,
        method: Literal["auto", "autodiff", "build_grad"] = "auto",
        force: bool = False,
    ) -> GraphWithNamedArgs:
        """The gradient graph: from the module's `build_grad` if it has one, unless `method` says otherwise.

        Differentiating can add outputs to this graph, so doing it again needs `force`.
        """
        if method not in ("auto", "autodiff", "build_grad"):
            raise ValueError(f"method must be 'auto', 'autodiff' or 'build_grad', not {method!r}.")
        if self.autodiff_applied and not force:
            raise RuntimeError(
                f"Autodiff has already been applied to {self.graph}. Pass force=True to repeat it."
            )
        module = self._from_module
        if method != "autodiff" and module is not None and module.implements_grad_graph:
            gradient = module.create_grad_graph(self, grads_provided, grads_required)
        elif method == "build_grad":
            raise RuntimeError(
                "method='build_grad' works only if `from_module` is specified and has a `build_grad`."
            )
        else:
            info = differentiate(self, grads_provided, grads_required, called_graphs_grad_info)
            gradient = GraphWithNamedArgs.from_grad_graph(info)
        self.autodiff_applied = True
        return gradient

    def print_schedule(self) -> str:
        """A listing of the ops in the order that they run. It is returned, not printed."""
        numbers: dict[Tensor, int] = {}
        names = {t: f"{name}=" for name, t in self.args.to_dict().items()}

        def listed(tensors: Iterable[Tensor], labels: Mapping[Tensor, str]) -> str:
            items = (f"{labels.get(t, '')}%{numbers.setdefault(t, len(numbers) + 1)}" for t in tensors)
            return f"({', '.join(items)})"

        inputs = listed(self.graph.inputs, names)
        body = [
            f"  {op.primitive.name}.{op.id} {listed(op.inputs, {})} -> {listed(op.outputs, {})}"
            for op in extend.ops_of(self.graph)
        ]
        header = f"{inputs} -> {listed(self.graph.outputs, {})} {{"
        return "\n".join([f"Graph : {self.graph.name}", header, *body, "}"])
