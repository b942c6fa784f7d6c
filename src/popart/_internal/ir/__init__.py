"""The types of what the `_pb_*` attributes return."""

from popart._internal.ir import op, patterns
from popart._types import DataType
from popxl._compat.facades import DataFlow
from popxl._compat.facades import GraphFacade as Graph
from popxl._compat.facades import IrFacade as Ir
from popxl._compat.facades import TensorFacade as Tensor
from popxl._compat.op_facades import OpFacade as Op
from popxl.ops._optionals import OptionalDataType, OptionalFloat, OptionalInt, OptionalInt64Vector
from popxl.ops.collectives.collectives import CollectiveOperator, CommGroup, CommGroupType
from popxl.tensorlocation import ExecutionContext, TileSet
