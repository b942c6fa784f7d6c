"""Calling a graph."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from popxl._compiler.scope import Scope
from popxl._ir.deferred import Value
from popxl._ir.effects import Effects
from popxl._ir.gradients import CalleeGradient, GradOp
from popxl._ir.graph import Graph
from popxl._ir.locating import located
from popxl._ir.op import Op
from popxl._ir.primitive import Primitive
from popxl._ir.tensor import Tensor, Unconnected
from popxl.errors import popart_internal_exception
from popxl.ops._call_arguments import check_like_inputs, match_arguments
from popxl.ops.copies import init

__all__ = ["CallSiteInfo", "call", "call_with_info"]


class CallSiteInfo:
    """A live view of one call: which tensors of the caller stand for which of the called graph."""

    def __init__(self, op: Op) -> None:
        self._site = op

    @property
    def called_graph(self) -> Graph:
        """The graph that is called."""
        return self._site.graphs[0]

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The caller's tensors that are passed, in the order of the inputs."""
        return tuple(t for t in self._site.inputs if not isinstance(t, Unconnected))

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """The caller's tensors that hold the results."""
        return tuple(self._site.outputs)

    def graph_to_parent_input_index(self, idx: int) -> int:
        """The index at the site of input `idx` of the called graph."""
        return idx

    def parent_to_graph_input_index(self, idx: int) -> int:
        """The index in the called graph of input `idx` of the site."""
        return idx

    def graph_to_parent_output_index(self, idx: int) -> int:
        """The index at the site of output `idx` of the called graph."""
        return idx

    def parent_to_graph_output_index(self, idx: int) -> int:
        """The index in the called graph of output `idx` of the site."""
        return idx

    def parent_input(self, idx: int) -> Tensor:
        """The caller's tensor that is input `idx` of the site."""
        if not 0 <= idx < len(self._site.inputs) or isinstance(self._site.inputs[idx], Unconnected):
            raise IndexError(f"The call has no input {idx}.")
        return self._site.inputs[idx]

    def parent_output(self, idx: int) -> Tensor:
        """The caller's tensor that is output `idx` of the site."""
        if not 0 <= idx < len(self._site.outputs):
            raise IndexError(f"The call has no output {idx}.")
        return self._site.outputs[idx]

    def graph_to_parent(self, graph_tensor: Tensor) -> Tensor:
        """The caller's tensor for an input, or failing that an output, of the called graph."""
        for inner, outer in (*self._input_pairs(), *self._output_pairs()):
            if inner is graph_tensor:
                return outer
        raise ValueError(
            f"{graph_tensor} is neither an input nor an output of {self.called_graph} at this call."
        )

    def parent_to_graph(self, parent_tensor: Tensor) -> Tensor:
        """The first input of the called graph that is fed by this tensor of the caller."""
        for inner, outer in self._input_pairs():
            if outer is parent_tensor:
                return inner
        raise ValueError(f"{parent_tensor} is not an input of this call.")

    def set_parent_input_modified(self, parent_tensor: Tensor, infer_modified_regions: bool = False) -> None:
        """Make the called graph's changes to this input reach `parent_tensor`, at this site only.

        With `infer_modified_regions`, the input is marked only if the graph really writes to it.
        """
        indices = [index for index, t in enumerate(self._site.inputs) if t is parent_tensor]
        if len(indices) != 1:
            raise popart_internal_exception(
                f"{parent_tensor} fills {len(indices)} inputs of the call; a modified one must fill just one."
            )
        if not infer_modified_regions or self.parent_to_graph(parent_tensor) in Effects().written(
            self.called_graph
        ):
            self._site.marked |= {indices[0]}

    def _input_pairs(self) -> list[tuple[Tensor, Tensor]]:
        return list(zip(self.called_graph._inputs, self._site.inputs, strict=False))

    def _output_pairs(self) -> list[tuple[Tensor, Tensor]]:
        return list(zip(self.called_graph._outputs, self._site.outputs, strict=False))


def _modifies(op: Op, effects: Effects) -> list[int]:
    return (
        [index for index in effects.written_inputs(op.graphs[0]) if index in op.marked] if op.marked else []
    )


def _lower(scope: Scope, op: Op, *inputs: Value) -> list[Value]:
    outputs, written = scope.call(op.graphs[0], inputs)
    return outputs + [written[index] for index in _modifies(op, scope.effects)]


def gradient_arguments(
    info: CalleeGradient, inputs: Sequence[Tensor], outputs: Sequence[Tensor], dys: Sequence[Tensor | None]
) -> list[Tensor]:
    """What to pass to a gradient graph, given a forward site's tensors and the gradients of its outputs."""
    graph = info.forward_graph
    values = dict(zip(graph._outputs, outputs, strict=False)) | dict(zip(graph._inputs, inputs, strict=False))
    arriving: dict[Tensor, list[Tensor]] = {}
    for output, dy in zip(graph._outputs, dys, strict=False):
        if dy is not None:
            arriving.setdefault(output, []).append(dy)

    def gradient_of(t: Tensor) -> Tensor:
        # A tensor that is output twice gets both gradients at its first connection.
        return functools.reduce(operator.add, arriving.pop(t)) if t in arriving else init(t.shape, t.dtype)

    return [
        gradient_of(c.fwd_tensor) if c.is_gradient else values[c.fwd_tensor] for c in info.expected_inputs
    ]


def gradient_positions(info: CalleeGradient) -> list[int | None]:
    """For each input of the forward graph, the output of the gradient graph that is its gradient."""
    positions = {t: index for index, t in enumerate(info.outputs[: len(info.graph._outputs)])}
    return [positions.get(t) for t in info.forward_graph._inputs]


def _grad(op: GradOp, *dys: Tensor | None) -> list[Tensor | None]:
    info = op.grad_infos[op.forward.graphs[0]]
    gradients = _add_call(info.graph, gradient_arguments(info, op.inputs, op.outputs, dys)).outputs
    return [None if position is None else gradients[position] for position in gradient_positions(info)]


CALL = Primitive(
    "Call",
    lambda *inputs, graph: [t.spec for t in graph._outputs],
    _lower,
    grad=_grad,
    contextual=True,
    accepts_deferred=True,
    modifies=_modifies,
    same_placement=False,
    mirrors_outputs=True,
)


def _add_call(graph: Graph, arguments: Sequence[Tensor]) -> CallSiteInfo:
    site = CallSiteInfo(CALL.apply(*arguments, graph=graph, name=[t.name for t in graph._outputs]))
    for graph_input, argument in zip(graph._inputs, arguments, strict=False):
        if graph_input in graph._by_ref_inputs:
            site.set_parent_input_modified(argument)
    return site


@located
def call_with_info(
    graph: Graph, *inputs: Any, inputs_dict: Mapping[Tensor, Any] | None = None, check_inputs: bool = True
) -> CallSiteInfo:
    """As `call`, but return the call site. Without `check_inputs`, `Session` reports a missing input."""
    arguments = match_arguments(graph, inputs, inputs_dict, check_inputs)
    check_like_inputs(graph, arguments)
    return _add_call(graph, arguments)


@located
def call(graph: Graph, *inputs: Any, inputs_dict: Mapping[Tensor, Any] | None = None) -> tuple[Tensor, ...]:
    """Run `graph`, and return a tuple with a copy of each of its outputs.

    `inputs`, with any lists flattened, fill its inputs from the first, and `inputs_dict` maps its
    other inputs to their arguments. Each has the shape and dtype of its input; host data becomes a
    constant. Changes to an input reach the caller only if the input is by reference.
    """
    return call_with_info(graph, *inputs, inputs_dict=inputs_dict).outputs
