"""The classes of ops, such as `AddOp`, for `isinstance` on the items of `_pb_graph.getOps()`."""

import sys

from popxl._compat.op_facades import MatMulPartialsType, op_class

__all__ = ["MatMulPartialsType", "collectives", "dynamic", "exchange"]

__getattr__ = op_class

# Class names are unique across the sub-namespaces, so one namespace serves as all of them.
collectives = dynamic = exchange = sys.modules[__name__]
