"""What the `_pb_*` attributes of an Ir, a graph and a tensor return."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from popxl._compat.op_facades import OpFacade, listed_ops
from popxl._compat.patterns import Patterns, PatternsLevel
from popxl._ir.aliasing import aliased_inputs
from popxl._ir.editing import apply_patterns
from popxl._ir.graph import Graph
from popxl._ir.options import SessionOptions
from popxl._ir.spec import TensorSpec
from popxl._ir.tensor import Tensor
from popxl._ir.variable import Variable
from popxl._logging import log
from popxl.ir import Ir
from popxl.replica_grouping import ReplicaGrouping

__all__ = ["GraphFacade", "IrFacade", "LocationInfo", "TensorFacade", "VariableSettings"]


@dataclass
class DataFlow:
    batchesPerStep: int = 1
    anchorTensors: Mapping[str, Any] = field(default_factory=dict)


class IrFacade:
    def __init__(self, ir: Ir) -> None:
        self._ir = ir
        self._patterns = Patterns(PatternsLevel.Minimal)

    def getSessionOptions(self) -> SessionOptions:
        return self._ir._options

    def getAllGraphs(self) -> list[GraphFacade]:
        return [GraphFacade(graph) for graph in self._ir._listed_graphs()]

    def getMainGraph(self) -> GraphFacade:
        return GraphFacade(self._ir.main_graph)

    def setDataFlow(self, flow: DataFlow) -> None:
        self._ir.num_host_transfers = flow.batchesPerStep

    def setPatterns(self, patterns: Patterns) -> None:
        self._patterns = patterns

    def applyPreAliasPatterns(self, graph: GraphFacade) -> None:
        if self._patterns.level >= PatternsLevel.Default:
            apply_patterns(graph._graph)

    def updateVertices(self) -> None:
        """Nothing derived from the ops is stored, so there is nothing to update."""

    def logIr(self) -> None:
        for graph in self._ir._graphs.values():
            log("DEBUG", "\n".join([repr(graph), *(op.describe() for op in graph._ops)]))


class GraphId(str):
    def str(self) -> Any:
        return self[:]


@dataclass(frozen=True)
class GraphFacade:
    _graph: Graph

    @property
    def id(self) -> GraphId:
        return GraphId(self._graph.id)

    def getOps(self) -> list[OpFacade]:
        return listed_ops(self._graph)

    # Ops run in the order that they were made.
    getOpSchedule = getOps

    def getOpIds(self) -> list[int]:
        return [op.id for op in self.getOps()]

    def setCanBeRecursivelyAutodiffed(self, allowed: bool) -> None:
        self._graph._needs_supplied_gradient = not allowed

    def canBeRecursivelyAutodiffed(self) -> bool:
        return not self._graph._needs_supplied_gradient


@dataclass(frozen=True)
class TensorInfo:
    _spec: TensorSpec

    def shape(self) -> list[int]:
        return list(self._spec.shape)

    def metaShape(self) -> list[int]:
        return list(self._spec.meta_shape)

    def data_type_lcase(self) -> str:
        return self._spec.dtype.name


@dataclass(frozen=True)
class TensorFacade:
    _tensor: Tensor

    @property
    def id(self) -> str:
        return self._tensor.id

    @property
    def info(self) -> TensorInfo:
        return TensorInfo(self._tensor.spec)

    def isAliased(self) -> bool:
        return any(self._tensor in aliased_inputs(t) for t in self._tensor._graph.tensors)


class LocationInfo:
    def __init__(self, tensor: Tensor) -> None:
        self._remote = tensor._remote if isinstance(tensor, Variable) else None
        self._is_sharded = isinstance(tensor, Variable) and tensor._is_sharded

    def isRemote(self) -> bool:
        return self._remote is not None

    def isSharded(self) -> bool:
        return self._is_sharded

    def getRemoteBufferInfo(self) -> tuple[int, int]:
        """The buffer's id and the offset in it; both are -1 for a tensor that is not remote."""
        return (self._remote.buffer.remote_buffer_id, self._remote.offset) if self._remote else (-1, -1)


class VariableSettings:
    def __init__(self, grouping: ReplicaGrouping) -> None:
        if not grouping.is_const:
            raise NotImplementedError(f"{grouping} has no constant stride, which variable settings need.")
        self._grouping = grouping

    def groups(self, replicas: int) -> list[list[int]]:
        if replicas != len(self._grouping.assignment):
            raise ValueError(f"{self._grouping} is not a grouping of {replicas} replicas.")
        return [list(group) for group in self._grouping._groups]

    def isUsingCommGroup(self) -> bool:
        return False

    def getStride(self) -> int:
        return self._grouping.stride

    def getGroupSize(self) -> int:
        return self._grouping.group_size
