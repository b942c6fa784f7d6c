"""The attributes through which programs reach PopART's objects, such as `ir._pb_ir`.

They are added to the public classes from here, so that those classes import nothing of the adapters.
"""

from typing import Any

from popxl._compat import facades
from popxl._compat.op_facades import of_op
from popxl._compat.sessions import InferenceSession
from popxl._ir.graph import Graph
from popxl._ir.op import Op
from popxl._ir.tensor import Tensor
from popxl.ir import Ir
from popxl.ops.calls import CallSiteInfo
from popxl.replica_grouping import ReplicaGrouping
from popxl.session import Session


def _ir_facade(ir: Ir) -> facades.IrFacade:
    # An Ir keeps one facade, since that remembers the patterns which a program has set.
    return vars(ir).setdefault("_pb_ir", facades.IrFacade(ir))


def _variable_settings(grouping: ReplicaGrouping, retrieval_mode: str | None = None) -> Any:
    return facades.VariableSettings(grouping)


_ATTRIBUTES: dict[type, dict[str, Any]] = {
    Ir: {"_pb_ir": property(_ir_facade)},
    Graph: {"_pb_graph": property(facades.GraphFacade)},
    Tensor: {"_pb_tensor": property(facades.TensorFacade), "location_info": property(facades.LocationInfo)},
    Op: {"facade": of_op},
    CallSiteInfo: {"_op": property(lambda info: of_op(info._site))},
    ReplicaGrouping: {"_to_variable_settings": _variable_settings},
    Session: {"_pb_session": property(InferenceSession)},
}


def install() -> None:
    """Give each class its attributes."""
    for cls, attributes in _ATTRIBUTES.items():
        for name, attribute in attributes.items():
            setattr(cls, name, attribute)
