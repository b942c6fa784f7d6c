"""Splitting the captured ops into the parts of a cycle."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from popxl import Graph, Tensor, ops
from popxl.extend import Effects, Op, aliased_inputs, copy_op, move_op, ops_of, producer, storage_roots
from popxl_addons.transforms.pipelining._part import Held, PipelineBoundGraph


def get_op_pipeline_stage(op: Op, op_dict: Mapping[int, int]) -> int:
    """The stage of `op`, given the stage of each captured op by its id."""
    if op.id not in op_dict:
        raise RuntimeError(f"{op} was not made in a stage of this pipeline.\n{op.describe()}")
    return op_dict[op.id]


class _Moved(NamedTuple):
    part: PipelineBoundGraph
    stage: int
    original_inputs: list[Tensor]


def _producers(op: Op) -> list[Op]:
    return [source for source in map(producer, op.inputs) if source is not None]


class Partition:
    """Ops of `graph`, as a body for each stage, its host loads and stores, and the copies of all stages."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._stages: dict[int, int] = {}
        self._loads: dict[int, PipelineBoundGraph] = {}
        self._bodies: dict[int, PipelineBoundGraph] = {}
        self._stores: dict[int, PipelineBoundGraph] = {}
        self._loading: set[Op] = set()
        self._moved: dict[Op, _Moved] = {}
        # Ordered sets: the tensors from outside, and what each stage is handed when a cycle starts.
        self._shared: dict[Held, None] = {}
        self._in_flight: dict[Held, None] = {}
        # Results of in-place ops before the block, through which it reaches shared tensors.
        self._awaited: dict[Held, None] = {}

    def required_for_host_load(self, op: Op) -> bool:
        """Whether `op` is a captured host load, or allocates the result of one."""
        return op in self._loading

    def construct_graphs(self, include_ops: Mapping[int, int]) -> None:
        """Move each op whose id `include_ops` maps to a stage into the graph of its part."""
        self._stages = dict(include_ops)
        captured = [op for op in ops_of(self.graph) if op.id in self._stages]
        self._check_direction(captured)
        for op in captured:
            if op.primitive.name == "HostLoad":
                self._loading.update([op, *_producers(op)])
        self._copies = self._new_part("copies")
        for stage in sorted(set(self._stages.values())):
            self._part_in(self._bodies, stage, "body")

        overwritten = self._overwritten_by_own_stage(captured)
        used_in_own_stage = {
            source
            for op in captured
            for source in _producers(op)
            if self._stages.get(source.id) == self._stages[op.id]
        }
        for op in captured:
            stage = self._stages[op.id]
            part = self._bodies[stage]
            if self.required_for_host_load(op):
                part = self._part_in(self._loads, stage, "loads")
            elif op.primitive.name == "HostStore":
                part = self._part_in(self._stores, stage, "stores")
                if op in overwritten:
                    self._snapshot_input(op, stage)
            elif op.primitive.name == "IpuCopy" and op not in overwritten and op not in used_in_own_stage:
                part = self._copies
            self.move_op_into_graph(part, op)

    def move_op_into_graph(self, graph: PipelineBoundGraph, op: Op) -> None:
        """Make `op` the last op of a part, and connect what it needs from other parts."""
        stage = get_op_pipeline_stage(op, self._stages)
        self._moved[op] = _Moved(graph, stage, op.inputs)
        move_op(op, graph.graph, [self._local(graph, t, stage) for t in op.inputs])

    def _check_direction(self, captured: Sequence[Op]) -> None:
        for op in captured:
            latest = max((self._stages.get(source.id, 0) for source in _producers(op)), default=0)
            if latest > self._stages[op.id]:
                raise ValueError(
                    f"Stage {self._stages[op.id]} uses a result of the later stage {latest}. "
                    f"Values can go back only through a variable.\n{op.describe()}"
                )

    def _overwritten_by_own_stage(self, captured: Sequence[Op]) -> set[Op]:
        """The stores and copies that cannot wait for the cycle's end, as their stage changes the input."""
        effects = Effects()
        written: dict[int, set[Tensor]] = {stage: set() for stage in self._bodies}
        found = set()
        for op in reversed(captured):
            later = written[self._stages[op.id]]
            if op.primitive.name in ("HostStore", "IpuCopy") and later & storage_roots(op.inputs):
                found.add(op)
            later |= storage_roots(op.inputs[index] for index in effects.modified(op))
        return found

    def _snapshot_input(self, store: Op, stage: int) -> None:
        """Give a store a copy of its input, taken at this point of the stage's body."""
        body = self._bodies[stage]
        with body.graph:
            store.inputs = [ops.identity(self._local(body, store.inputs[0], stage))]
        (snapshot,) = _producers(store)
        snapshot.order = store.order
        self._moved[snapshot] = _Moved(body, stage, snapshot.inputs)

    def _new_part(self, name: str) -> PipelineBoundGraph:
        return PipelineBoundGraph(self.graph.ir.create_empty_graph(f"pipeline_{name}"))

    def _part_in(self, parts: dict[int, PipelineBoundGraph], stage: int, name: str) -> PipelineBoundGraph:
        if stage not in parts:
            parts[stage] = self._new_part(f"stage_{stage}_{name}")
        return parts[stage]

    def _local(self, part: PipelineBoundGraph, tensor: Tensor, stage: int) -> Tensor:
        """The tensor of `part` that stands for `tensor` in this stage.

        Only tensors that own their storage cross between parts, and views are taken again, so
        that a write through one handle is still seen through the others.
        """
        while source := producer(tensor):
            moved = self._moved.get(source)
            if moved and moved.part is part and moved.stage == stage:
                return tensor
            if not aliased_inputs(tensor):
                if moved:
                    return self._hand_over(tensor, moved, part, stage)
                break
            operands = moved.original_inputs if moved else source.inputs
            if not source.primitive.in_place:
                viewed = [self._local(part, t, stage) for t in operands]
                return copy_op(source, part.graph, dict(zip(source.inputs, viewed, strict=True))).output
            if not moved:
                self._awaited[Held(tensor, None)] = None
            tensor = operands[0]
        self._shared[Held(tensor, None)] = None
        return part.add_variable_input(Held(tensor, None))

    def _hand_over(self, tensor: Tensor, origin: _Moved, part: PipelineBoundGraph, stage: int) -> Tensor:
        origin.part.add_output_tensor(tensor, Held(tensor, origin.stage))
        for later in range(origin.stage + 1, stage + 1):
            self._in_flight[Held(tensor, later)] = None
        return part.add_variable_input(Held(tensor, stage))
