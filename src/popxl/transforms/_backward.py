"""Reverse-mode differentiation of one graph, given the gradients of the graphs that it calls."""

from collections.abc import Mapping, Sequence
from itertools import count

from popxl import dtypes, ops
from popxl._ir import editing
from popxl._ir.collector import collector_paused
from popxl._ir.context import CONTEXT
from popxl._ir.gradients import GradOp
from popxl._ir.graph import Graph
from popxl._ir.op import Op
from popxl._ir.tensor import Constant, Tensor
from popxl.errors import popart_exception
from popxl.ops.branches import IF, pass_on_saved_transfers
from popxl.ops.transfers import moves_data
from popxl.tensor import graph_input
from popxl.transforms.grad_info import GradGraphInfo, connection, grad_graph_info

_GRADIENT = "Gradient___"


def differentiate(
    forward: Graph,
    provided: Sequence[Tensor],
    required: Sequence[Tensor] | None,
    grad_infos: Mapping[Graph, GradGraphInfo],
) -> GradGraphInfo:
    """Build the gradient graph. Without `required`, it returns the gradient of every input that has one."""
    for site in forward._ops:
        if site.primitive is IF:
            pass_on_saved_transfers(site)
    names = (f"{forward.id}_bwd{f'_{n}' if n else ''}" for n in count())
    graph = Graph._create(forward.ir, next(name for name in names if name not in forward.ir._graphs))
    settings = {"graphs": [graph], "name_scopes": (), "in_sequence": None, "checks_placement": False}
    try:
        with CONTEXT.using(**settings), collector_paused():
            return _Backward(forward, graph, grad_infos).build(provided, required)
    except BaseException:
        editing.remove_graph(graph)
        raise


class _Backward:
    def __init__(self, forward: Graph, graph: Graph, grad_infos: Mapping[Graph, GradGraphInfo]) -> None:
        self._forward, self._graph, self._grad_infos = forward, graph, grad_infos
        self._gradients: dict[Tensor, Tensor] = {}
        # What stands in the gradient graph for the value of each forward tensor.
        self._values: dict[Tensor, Tensor] = {}
        # Values that are saved if any of some gradients is used, whether or not it reads them.
        self._pinned: list[tuple[list[Tensor], list[Tensor]]] = []

    def build(self, provided: Sequence[Tensor], required: Sequence[Tensor] | None) -> GradGraphInfo:
        for t in provided:
            seed = graph_input(name=_GRADIENT + t.name, **t.spec)
            # A called graph is given a gradient for every output, even for a comparison's.
            if required is not None or t.dtype is not dtypes.bool:
                self._accumulate(t, seed)
        self._propagate(self._forward._inputs if required is None else required)

        if required is None:
            required = [t for t in self._forward._inputs if t in self._gradients]
        if missing := [t.name for t in required if t not in self._gradients]:
            raise popart_exception(
                f"No gradient reaches {', '.join(missing)} in {self._forward}. Leave labels, masks, seeds "
                "and whatever else has none out of `grads_required`."
            )
        for t in required:
            self._output(t)
        saved = self._connect_values()
        inputs = [connection(t, is_gradient=True) for t in provided] + [
            connection(t, is_gradient=False) for t in saved
        ]
        return grad_graph_info(
            self._graph, self._forward, inputs, [connection(t, is_gradient=True) for t in required]
        )

    def _propagate(self, required: Sequence[Tensor]) -> None:
        dependent = set(required)
        for op in self._forward._ops:
            if op.primitive.grad and not dependent.isdisjoint(op.inputs):
                dependent.update(op.outputs)
        # The scope keeps the names of new tensors clear of those of saved ones.
        with CONTEXT.using(ipu_id=None, source=None, name_scopes=("backward",)):
            for op in reversed(self._forward._ops):
                needed = [t in dependent for t in op.inputs]
                if op.primitive.grad and any(needed) and not self._gradients.keys().isdisjoint(op.outputs):
                    CONTEXT.ipu_id, CONTEXT.source = op.placement.ipu, op.source
                    self._apply_rule(op, needed)

    def _apply_rule(self, op: Op, needed: list[bool]) -> None:
        assert op.primitive.grad is not None
        seen = GradOp(
            op, [*map(self._value, op.inputs)], [*map(self._value, op.outputs)], needed, self._grad_infos
        )
        results = op.primitive.grad(seen, *map(self._gradients.get, op.outputs))
        results = [results] if results is None or isinstance(results, Tensor) else results
        for t, gradient, is_needed in zip(op.inputs, results, needed, strict=False):
            if gradient is not None and is_needed:
                self._accumulate(t, _like(gradient, t))
        if op.primitive.saves_all:
            self._pinned.append((list(results), seen.inputs + seen.outputs))

    def _value(self, t: Tensor) -> Tensor:
        if t not in self._values:
            self._values[t] = t._stand_in(self._graph)
        return self._values[t]

    def _accumulate(self, t: Tensor, gradient: Tensor) -> None:
        self._gradients[t] = self._gradients[t] + gradient if t in self._gradients else gradient

    def _output(self, t: Tensor) -> None:
        gradient = self._gradients[t]
        # One tensor can be the gradient of several, and an input's name is already taken.
        if gradient._producer is None or gradient.name.startswith(_GRADIENT):
            with CONTEXT.using(ipu_id=(t._find_placement() or CONTEXT.placement).ipu):
                gradient = ops.identity(gradient)
        editing.rename(gradient, _GRADIENT + t.name)
        self._graph._add_output(gradient)

    def _connect_values(self) -> list[Tensor]:
        """Drop unused work, make inputs of the forward values that are still used, and return those."""
        graph, forward = self._graph, self._forward
        kept, used = editing.ops_leading_to(graph, graph._outputs)
        editing.remove_ops(graph, set(graph._ops).difference(kept))
        for constant in graph.constants:
            if constant not in used:
                del graph._tensors[constant.name]
        for gradients, values in self._pinned:
            if not used.isdisjoint(gradients):
                used.update(values)
        saved = [t for t, value in self._values.items() if value in used]
        exposed = {*forward._inputs, *forward._outputs}
        if _has_fixed_outputs(forward):
            saved = self._recompute(saved, exposed)

        saved.sort(key=lambda t: t._name)
        for t in saved:
            graph._register(self._value(t), t.name)
            graph._inputs.append(self._value(t))
            if t not in exposed:
                forward._add_output(t)
        return saved

    def _recompute(self, wanted: list[Tensor], exposed: set[Tensor]) -> list[Tensor]:
        """Compute `wanted` again at the start of the gradient graph. Returns what that needs to be given."""
        graph = self._graph
        # A stream will have moved on by then, and a remote buffer may have changed.
        transferred = {t for op in self._forward._ops if moves_data(op) for t in op.outputs} - exposed
        exposed = exposed | transferred
        forward_ops, needed = editing.ops_leading_to(self._forward, wanted, given=exposed)
        given = [t for t in needed if t in exposed]
        self._forward._saved_transfers |= transferred & needed
        copies = {t: self._value(t) for t in given}
        copies |= {t: Constant._holding(t._data, t.name) for t in needed - exposed if isinstance(t, Constant)}
        backward_ops, graph._ops = graph._ops, []
        for op in forward_ops:
            editing.copy_op(op, graph, copies)
        graph._ops += backward_ops
        editing.substitute(graph, {self._values[t]: copies[t] for t in wanted if t not in exposed})
        return given


def _has_fixed_outputs(graph: Graph) -> bool:
    """Whether `graph` is a loop body or a branch, whose outputs have to match something else."""
    return any(
        site.graph._is_loop_wrapper or not site.primitive.mirrors_outputs for site in graph._call_sites
    )


def _like(gradient: Tensor, t: Tensor) -> Tensor:
    """`gradient` summed over the axes that `t` was broadcast along, in the dtype of `t`."""
    if gradient._shape != t._shape:
        padded = (1,) * (gradient.rank - t.rank) + t.shape
        if len(padded) != gradient.rank or any(
            e not in (1, g) for e, g in zip(padded, gradient.shape, strict=True)
        ):
            raise popart_exception(f"A gradient of shape {gradient.shape} does not fit {t}.")
        if gradient.nelms != t.nelms:
            gradient = ops.sum(
                gradient, [axis for axis, extent in enumerate(padded) if extent != gradient.shape[axis]]
            )
        if gradient.shape != t.shape:
            gradient = ops.reshape(gradient, t.shape)
    return gradient if gradient._dtype is t._dtype else ops.cast(gradient, t.dtype)
