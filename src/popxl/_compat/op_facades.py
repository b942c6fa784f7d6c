"""Ops as `_pb_graph.getOps()` shows them, each an instance of the class that `popart` names for its type."""

import enum
import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from popxl import dtypes
from popxl._ir.effects import Effects
from popxl._ir.graph import Graph
from popxl._ir.op import Op
from popxl.ops.loops import EXTRA_INPUTS

# The types whose class is not named by appending "Op".
CLASS_NAMES = {
    "Sub": "SubtractOp",
    "Neg": "NegateOp",
    "IsNaN": "IsNaN",
    "IsInf": "IsInf",
    "PopartTiedGather": "TiedGatherOp",
    "OneHot": "OnehotOp",
    "GroupNormalization": "GroupNormOp",
    "BatchNormalization": "BatchNormOp",
    "PopartSparseAccumulate": "SparseAccumulateOp",
}


@dataclass(frozen=True, repr=False)
class OpFacade:
    _op: Op
    _type: str

    @property
    def id(self) -> int:
        return self._op.id

    def opType(self) -> str:
        return self._type

    def getGraph(self) -> Any:
        return cast(Any, self._op.graph)._pb_graph

    def getCalledGraphs(self) -> list[Any]:
        return [cast(Any, graph)._pb_graph for graph in self._op.graphs]

    def getInputTensors(self) -> list[Any]:
        return [cast(Any, t)._pb_tensor for t in self._op.inputs]

    def getOutputTensors(self) -> list[Any]:
        return [cast(Any, t)._pb_tensor for t in self._op.outputs]

    def modifiesIndex(self, index: int) -> bool:
        return index in self._op.marked or index in Effects().modified(self._op)

    def isOptimizerOp(self) -> bool:
        return False

    def __repr__(self) -> str:
        return f"{self._type}.{self.id}"


class _Loop(OpFacade):
    def modifiesIndex(self, index: int) -> bool:
        return super().modifiesIndex(index - EXTRA_INPUTS)


class MatMulPartialsType(enum.Enum):
    HALF = 0
    FLOAT = 1


class _MatMul(OpFacade):
    def getPartialsType(self) -> MatMulPartialsType:
        # A product of float8 operands records none, and has a float16 result.
        is_half = self._op.hints.get("partials_type", self._op.output.dtype) is dtypes.float16
        return MatMulPartialsType.HALF if is_half else MatMulPartialsType.FLOAT

    def useFullyConnectedPass(self) -> bool:
        return self._op.hints.get("use_fully_connected_pass", False)


@dataclass
class ConvOptions:
    availableMemoryProportions: list[float] = field(default_factory=list)


class _Conv(OpFacade):
    def getConvOptions(self) -> ConvOptions:
        return ConvOptions(list(self._op.hints.get("available_memory_proportions") or ()))

    def setConvOptions(self, options: ConvOptions) -> None:
        self._op.hints["available_memory_proportions"] = list(options.availableMemoryProportions)


class _Optimizer(OpFacade):
    def isOptimizerOp(self) -> bool:
        return True


class OptimizerValue(NamedTuple):
    number: float

    def val(self) -> float:
        return self.number


class _Scaled(_Optimizer):
    def getFactor(self) -> OptimizerValue:
        return OptimizerValue(0.0 if "f" in self._op.keywords else float(self._op.attrs.get("f", 1.0)))


class _SparseAccumulate(_Scaled):
    def getAxis(self) -> int:
        return self._op.attrs["axis"]


_BASES = {
    "LoopOp": _Loop,
    "MatMulOp": _MatMul,
    "ConvOp": _Conv,
    "ConvTransposeOp": _Conv,
    "AccumulateOp": _Scaled,
    "AccumulatorScaleOp": _Scaled,
    "SparseAccumulateOp": _SparseAccumulate,
    "AdamUpdaterOp": _Optimizer,
    "AdamVarUpdateOp": _Optimizer,
    "CopyVarUpdateOp": _Optimizer,
}


@functools.cache
def op_class(name: str) -> type[OpFacade]:
    """The class of that name. They are made on demand, because custom ops have classes too."""
    if not name.endswith("Op") and name not in CLASS_NAMES.values():
        raise AttributeError(f"There is no class of ops named {name!r}.")
    return type(name, (_BASES.get(name, OpFacade),), {})


def of_op(op: Op, op_type: str | None = None) -> OpFacade:
    """`op`, shown as having its own type or else `op_type`."""
    op_type = op_type or op.primitive.name
    return op_class(CLASS_NAMES.get(op_type, f"{op_type}Op"))(op, op_type)


def listed_ops(graph: Graph) -> list[OpFacade]:
    """The ops of `graph` as PopART would hold them: merged transfers as one, and compiled ones resolved."""
    last_merged = {op.hints.get("merged_into"): op for op in graph._ops}
    listed = []
    for op in graph._ops:
        if merged := op.hints.get("merged_into"):
            if op is last_merged[merged]:
                listed.append(of_op(op, "MultiExchange"))
        elif op.primitive.name == "ConvTranspose" and graph.ir._has_session:
            listed += [of_op(op, "ConvFlipWeights"), of_op(op, "Conv")]
        else:
            listed.append(of_op(op))
    return listed
