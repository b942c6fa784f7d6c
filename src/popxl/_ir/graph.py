"""Graphs: lists of ops that stay open for editing until a Session is made."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import count
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from popxl._ir.context import CONTEXT, Ir
from popxl._ir.tensor import Constant, Tensor
from popxl._ir.variable import Variable
from popxl.errors import popart_exception

if TYPE_CHECKING:
    from popxl._ir.op import Op

_hook_handles = count()
_NAME = attrgetter("_name")


class Graph:
    """Ops over tensors. `with graph:` makes it the one that new ops join. Made by an `Ir`."""

    _ir: Ir
    _id: str
    _ops: list[Op]
    _tensors: dict[str, Tensor]
    _inputs: list[Tensor]
    _outputs: list[Tensor]
    _by_ref_inputs: set[Tensor]
    # The ops, in any graph, that call this one.
    _call_sites: list[Op]
    _hooks: dict[int, Callable[[Op], Any]]
    # It has a hand-written gradient, which differentiating a caller must not silently bypass.
    _needs_supplied_gradient = False
    # It repeats work of another graph on purpose, to save memory, so XLA must not merge the two.
    _recomputes = False
    # `repeat` made it, and its one op calls the loop's body.
    _is_loop_wrapper = False
    # Outputs that only its gradient wants, which are no results of a loop or a conditional.
    _saved_transfers: frozenset[Tensor] = frozenset()

    def __init__(self) -> None:
        raise TypeError("A Graph cannot be constructed; use ir.main_graph or ir.create_graph.")

    @classmethod
    def _create(cls, ir: Ir, id: str) -> Graph:
        graph = object.__new__(cls)
        graph._ir, graph._id = ir, id
        graph._ops, graph._inputs, graph._outputs, graph._call_sites = [], [], [], []
        graph._tensors, graph._hooks, graph._by_ref_inputs = {}, {}, set()
        ir._graphs[id] = graph
        return graph

    @property
    def id(self) -> str:
        """A name that is unique in the Ir; empty for the main graph."""
        return self._id

    @property
    def name(self) -> str:
        """The same as `id`."""
        return self._id

    @property
    def ir(self) -> Ir:
        """The Ir that this graph belongs to."""
        return self._ir

    @property
    def main_graph(self) -> Graph:
        """The main graph of the same Ir."""
        return self._ir.main_graph

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The inputs, in the order declared."""
        return tuple(self._inputs)

    @property
    def inputs_by_name(self) -> dict[str, Tensor]:
        """The inputs, keyed by their names."""
        return {t.name: t for t in self._inputs}

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """The outputs, in the order declared."""
        return tuple(self._outputs)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """Every tensor of this graph."""
        return tuple(self._tensors.values())

    @property
    def variables(self) -> tuple[Variable, ...]:
        """The variables, sorted by id. Only the main graph has any."""
        return tuple(sorted((t for t in self._tensors.values() if isinstance(t, Variable)), key=_NAME))

    @property
    def constants(self) -> tuple[Constant, ...]:
        """The constants, sorted by id."""
        return tuple(sorted((t for t in self._tensors.values() if isinstance(t, Constant)), key=_NAME))

    @property
    def called_graphs(self) -> tuple[Graph, ...]:
        """The graphs that this one calls directly, each once."""
        return tuple(dict.fromkeys(callee for op in self._ops for callee in op.graphs))

    def get_tensor(self, tensor_id: str) -> Tensor:
        """The tensor of this graph with that `id`."""
        tensor = self._tensors.get(tensor_id.removeprefix(f"{self._id}/") if self._id else tensor_id)
        if tensor is None or tensor.id != tensor_id:
            raise popart_exception(f"{self} has no tensor with the id {tensor_id!r}.")
        return tensor

    def register_op_created_hook(self, fn: Callable[[Any], Any]) -> int:
        """Call `fn(op)` after each op is added to this graph. Returns a handle for removing it."""
        handle = next(_hook_handles)
        self._hooks[handle] = lambda op: fn(op.facade())
        return handle

    def remove_op_created_hook(self, handle: int) -> None:
        """Stop calling the function that was registered under `handle`."""
        if self._hooks.pop(handle, None) is None:
            raise ValueError(f"{self} has no hook with the handle {handle}.")

    def _register(self, tensor: Tensor, name: str) -> None:
        """Take `tensor` in under `name`, with a suffix if that is taken."""
        unique = name
        while unique in self._tensors:
            unique = f"{name}__t{next(self._ir._name_suffixes)}"
        tensor._graph, tensor._name = self, unique
        self._tensors[unique] = tensor

    def _append(self, op: Op) -> None:
        self._ops.append(op)
        for callee in dict.fromkeys(op.graphs) if op.graphs else ():
            callee._call_sites.append(op)
        for hook in list(self._hooks.values()):
            hook(op)

    def _add_output(self, tensor: Tensor) -> None:
        self._outputs.append(tensor)
        for site in self._call_sites:
            if site.primitive.mirrors_outputs:
                site.add_output(tensor.spec, tensor.name)

    def _result_indices(self) -> list[int]:
        """The outputs that count when this graph is a loop's body or a branch."""
        return [index for index, t in enumerate(self._outputs) if t not in self._saved_transfers]

    def _passed_for(self, tensor: Tensor) -> Iterator[Tensor]:
        """What the call sites pass for `tensor`, if it is an input."""
        if self._call_sites and tensor in self._inputs:
            index = self._inputs.index(tensor)
            for site in self._call_sites:
                if site.primitive.mirrors_outputs:
                    yield from site.inputs[index : index + 1]

    def _unwrapped(self) -> Graph:
        """The graph as the user wrote it: the body for a loop's wrapper, and otherwise itself."""
        return self.called_graphs[0] if self._is_loop_wrapper else self

    def _reachable(self) -> list[Graph]:
        """This graph and all that it calls at any depth, each after those that it calls."""
        done: dict[Graph, None] = {}
        path = {self: iter(self.called_graphs)}
        while path:
            graph = next(reversed(path))
            callee = next(path[graph], None)
            if callee is None:
                done[path.popitem()[0]] = None
            elif callee in path:
                raise popart_exception(f"{callee} calls itself. Use ops.repeat for a loop.")
            elif callee not in done:
                path[callee] = iter(callee.called_graphs)
        return list(done)

    def __enter__(self) -> Graph:
        if CONTEXT.graphs and CONTEXT.ir is not self._ir:
            raise RuntimeError(f"Cannot enter a graph of {self._ir} while one of {CONTEXT.ir} is current.")
        CONTEXT.graphs.append(self)
        return self

    def __exit__(self, *exc: object) -> None:
        CONTEXT.graphs.pop()

    def __contains__(self, value: object) -> bool:
        if not isinstance(value, Tensor):
            raise TypeError(f"A graph contains Tensors, not {type(value).__name__}.")
        return self._tensors.get(value.name) is value

    def __eq__(self, value: object) -> bool:
        if not isinstance(value, Graph):
            raise TypeError(f"A Graph cannot be compared with {type(value).__name__}.")
        return self is value

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"Graph[id={self._id} name={self._id}]"
