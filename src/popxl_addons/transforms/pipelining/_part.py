"""One part of a cycle, as a graph: a stage's loads, its body or its stores, or all the copies."""

from collections.abc import Mapping
from typing import NamedTuple

import popxl
from popxl import Graph, Tensor, ops


class Held(NamedTuple):
    """A tensor of the captured block, for the micro-batch that `stage` has; None if the stages share it."""

    tensor: Tensor
    stage: int | None


class PipelineBoundGraph:
    """A graph whose inputs and outputs are known by the tensors of the captured block that they hold."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.inputs: dict[Held, Tensor] = {}
        self._outputs: dict[Held, None] = {}
        self._arguments: dict[Tensor, Tensor] = {}

    @property
    def original_output_ids(self) -> tuple[Held, ...]:
        """What each output holds."""
        return tuple(self._outputs)

    def add_variable_input(self, tensor: Held) -> Tensor:
        """The by-reference input that holds `tensor`, which is added at the first request."""
        if tensor not in self.inputs:
            with self.graph:
                like = tensor.tensor
                self.inputs[tensor] = popxl.graph_input(name=like.name, by_ref=True, **like.spec)
        return self.inputs[tensor]

    def add_output_tensor(self, tensor: Tensor, original_id: Held) -> None:
        """Make `tensor` the output that holds `original_id`, unless there is one."""
        if original_id not in self._outputs:
            self._outputs[original_id] = None
            with self.graph:
                popxl.graph_output(tensor)

    def reconnect_input(self, original_id: Held, new: Tensor) -> None:
        """Pass `new` for the input that holds `original_id`, from the next call on."""
        self._arguments[self.inputs[original_id]] = new

    def call(self, *args: Tensor, inputs_dict: Mapping[Tensor, Tensor] | None = None) -> tuple[Tensor, ...]:
        """Call the graph with what is connected. `args` and `inputs_dict` replace it, for this call."""
        positional = dict(zip(self.graph.inputs, args, strict=False))
        return ops.call(self.graph, inputs_dict={**self._arguments, **positional, **(inputs_dict or {})})

    def __contains__(self, value: Tensor) -> bool:
        return value in self.graph
