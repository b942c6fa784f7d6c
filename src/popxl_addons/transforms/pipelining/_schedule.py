"""Running the parts of a cycle in the order of a pipeline."""

from collections.abc import Iterable, Mapping

import popxl
from popxl import Graph, Tensor, ops
from popxl.extend import ops_of
from popxl.ops.calls import CallSiteInfo
from popxl_addons.transforms.pipelining._part import Held, PipelineBoundGraph
from popxl_addons.transforms.pipelining._partition import Partition


class Pipelining(Partition):
    """Replaces ops of `graph` by one call, which runs them `steps` times as a pipeline.

    In cycle `c`, stage `s` has micro-batch `c - s`. A value that later stages use moves on by one
    stage at the end of each cycle, so it stays with its micro-batch.
    """

    def __init__(self, graph: Graph, steps: int) -> None:
        super().__init__(graph)
        self.steps = steps
        # The tensors of the graph being built, at this point of the schedule.
        self._values: dict[Held, Tensor] = {}

    def apply(self, include_ops: Mapping[int, int] | None = None) -> None:
        """Pipeline the ops whose ids `include_ops` maps to stages; by default all, with a stage per IPU."""
        if include_ops is None:
            include_ops = {op.id: op.placement.ipu or 0 for op in ops_of(self.graph)}
        stages = sorted(set(include_ops.values()))
        if not stages:
            return
        if stages != list(range(len(stages))):
            raise ValueError(f"Pipeline stages are numbered from 0 without gaps, but ops are in {stages}.")
        if self.steps < 2 * len(stages):
            raise ValueError(
                f"A pipeline of {len(stages)} stages needs at least {2 * len(stages)} steps, "
                f"not {self.steps}."
            )
        self.construct_graphs(include_ops)
        pipeline = self.build()
        with self.graph:
            ops.call(pipeline, [held.tensor for held in (*self._shared, *self._awaited)])

    def build(self) -> Graph:
        """The graph that fills the pipeline, runs it while full, and drains it."""
        stages = len(self._bodies)
        pipeline = self.graph.ir.create_empty_graph("pipeline")
        with pipeline, popxl.in_sequence():
            self._values = _add_inputs(self._shared, by_ref=True)
            # Nothing reads these. They declare that the call comes after the ops that made them.
            _add_inputs(self._awaited, by_ref=False)
            for end in range(1, stages):
                self.cycle(0, end)
            self.main_cycle()
            for start in range(1, stages):
                self.cycle(start, stages)
        return pipeline

    def main_cycle(self) -> None:
        """Add the loop over the cycles in which every stage works."""
        arguments = [self._value(held) for held in (*self._in_flight, *self._shared)]
        loop = ops.repeat_with_info(self.repeat_graph(), self.steps - len(self._bodies) + 1, arguments)
        for index, held in enumerate(self._in_flight):
            self.move_copied_tensor_out_of_nested_repeat_graph(index, held, loop)

    def repeat_graph(self) -> Graph:
        """One cycle of all the stages, as a graph that carries the values that are in flight."""
        outer = self._values
        body = self.graph.ir.create_empty_graph("pipeline_cycle")
        with body:
            self._values = _add_inputs(self._in_flight, by_ref=False) | _add_inputs(self._shared, by_ref=True)
            self.cycle(0, len(self._bodies))
            for held in self._in_flight:
                popxl.graph_output(self._value(held))
        self._values = outer
        return body

    def move_copied_tensor_out_of_nested_repeat_graph(
        self, op_in_index: int, original: Held, repeat_op: CallSiteInfo
    ) -> None:
        """Take `original` from what the loop last carried into its input `op_in_index`."""
        self._values[original] = repeat_op.parent_output(op_in_index)

    def cycle(self, start: int, end: int) -> None:
        """Add one cycle, in which the stages from `start` up to but not including `end` work."""
        self.load(start, end)
        self.compute(start, end)
        self.store(start, end)
        self.copy()

    def load(self, start: int, end: int) -> None:
        """Add the host loads of these stages."""
        self._run_stages(self._loads, start, end)

    def compute(self, start: int, end: int) -> None:
        """Add the bodies of these stages."""
        self._run_stages(self._bodies, start, end)

    def store(self, start: int, end: int) -> None:
        """Add the host stores of these stages."""
        self._run_stages(self._stores, start, end)

    def copy(self) -> None:
        """Add the copies between IPUs, and hand each value that is in flight to the next stage."""
        self._run(self._copies)
        onward = {
            Held(tensor, None if stage is None else stage + 1): value
            for (tensor, stage), value in self._values.items()
        }
        self._values = {
            held: t for held, t in onward.items() if held in self._shared or held in self._in_flight
        }

    def remap_tensors(self, original_ids: Iterable[Held], new_outputs: Iterable[Tensor]) -> None:
        """Record which tensors hold these values from here on."""
        self._values.update(zip(original_ids, new_outputs, strict=True))

    def _run_stages(self, parts: Mapping[int, PipelineBoundGraph], start: int, end: int) -> None:
        for stage in range(start, end):
            if stage in parts:
                self._run(parts[stage])

    def _run(self, part: PipelineBoundGraph) -> None:
        for held in part.inputs:
            part.reconnect_input(held, self._value(held))
        self.remap_tensors(part.original_output_ids, part.call())

    def _value(self, held: Held) -> Tensor:
        # The copies of all stages run together, so those of an idle stage are given zeros.
        return self._values[held] if held in self._values else ops.init(**held.tensor.spec)


def _add_inputs(holding: Iterable[Held], by_ref: bool) -> dict[Held, Tensor]:
    return {h: popxl.graph_input(name=h.tensor.name, by_ref=by_ref, **h.tensor.spec) for h in holding}
