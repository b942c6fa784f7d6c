"""Recording which stage each op of a block belongs to."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import popxl
from popxl import Graph, Tensor, ops
from popxl.extend import producer, site_of
from popxl.ops.calls import CallSiteInfo
from popxl.transforms.grad_info import GradGraphInfo
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.transforms.pipelining._partition import get_op_pipeline_stage
from popxl_addons.transforms.pipelining._schedule import Pipelining
from popxl_addons.transforms.pipelining._stash import Restore, Stash
from popxl_addons.variable_factory import NamedVariableFactories


class StageContext:
    """The stages of one `pipelined_execution` block."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._current: int | None = None
        self._capturing = True
        self._stages: dict[int, int] = {}

    def hook(self, op: Any) -> None:
        """Put a new op in the current stage."""
        if self._capturing:
            self._stages[op.id] = self._require_stage(f"The op {op.opType()} was made")

    @contextmanager
    def stage(self, i: int) -> Iterator[None]:
        """Put the ops of a block in stage `i`. Stages may be nested, and entered again."""
        outer, self._current = self._current, operator.index(i)
        try:
            yield
        finally:
            self._current = outer

    def stash_and_restore_tensor(self, t: Tensor, from_stage: int | None = None) -> Tensor:
        """The value that `t` had in `from_stage`, by default that of its producer, for this micro-batch."""
        to_stage = self._require_stage("A tensor was restored")
        if from_stage is None:
            source = producer(t)
            if source is None:
                raise RuntimeError(f"{t} has no producer, so `from_stage` must say when to stash it.")
            from_stage = get_op_pipeline_stage(source, self._stages)
        if to_stage <= from_stage:
            raise TypeError(
                f"{t} is stashed in stage {from_stage}, so it can be restored only in a later stage, "
                f"not in stage {to_stage}."
            )
        factories, stash = Stash().create_graph(t, to_stage - from_stage + 1)
        ring = self._allocate(factories)
        with self.stage(from_stage):
            stash.bind(ring).call(t)
        factories, restore = Restore().create_graph(ring.stash)
        (restored,) = restore.bind(self._allocate(factories)).call(ring.stash)
        if t.meta_shape:
            return ops.var_updates.copy_var_update_(ops.init(**t.spec), restored)
        return restored

    def stash_and_restore_activations(
        self, call_info: CallSiteInfo, grad_info: GradGraphInfo
    ) -> dict[Tensor, Tensor]:
        """`grad_info.inputs_dict(call_info)`, with what the pipeline made restored for this micro-batch."""
        activations = grad_info.inputs_dict(call_info)
        from_stage = self._stages.get(site_of(call_info).id)
        if self._require_stage("Activations were restored") == from_stage:
            return activations
        restored = {
            t: self.stash_and_restore_tensor(t, from_stage)
            for t in dict.fromkeys(activations.values())
            if (source := producer(t)) and source.id in self._stages
        }
        return {graph_input: restored.get(t, t) for graph_input, t in activations.items()}

    def _require_stage(self, event: str) -> int:
        if self._current is None:
            raise RuntimeError(f"{event} in a pipeline but outside any stage. Use `with pipeline.stage(i):`.")
        return self._current

    def _allocate(self, factories: NamedVariableFactories) -> NamedTensors:
        if self._graph is self._graph.main_graph:
            return factories.init()
        # No variable can reach a graph that is not called yet, and a ring need not outlive one execution.
        self._capturing = False
        try:
            return factories.init_zero()
        finally:
            self._capturing = True


@contextmanager
def pipelined_execution(steps: int) -> Iterator[StageContext]:
    """Run the ops that a block adds to the current graph `steps` times, as a pipeline.

    Each op is made inside `with pipeline.stage(i):`, and `steps` is at least twice the number of
    stages. A cycle runs the host loads, the stages in ascending order, the host stores, and then the
    copies between IPUs, with stage `s` on the micro-batch that stage 0 had `s` cycles before.
    Tensors from outside are shared by reference. Those made inside cannot be used after the block.
    """
    graph = popxl.gcg()
    context = StageContext(graph)
    handle = graph.register_op_created_hook(context.hook)
    try:
        # A stash reads tensors that the program did not know it had to order its writes against.
        with popxl.in_sequence():
            yield context
    finally:
        graph.remove_op_created_hook(handle)
    Pipelining(graph, steps).apply(context._stages)
