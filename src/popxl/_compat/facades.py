"""What the `_pb_*` attributes return."""

from types import SimpleNamespace
from typing import Any


def of_ir(ir: Any) -> Any:
    return SimpleNamespace(
        getAllGraphs=lambda: list(ir._graphs.values()), getSessionOptions=lambda: ir._options
    )


def of_op(op: Any) -> Any:
    return SimpleNamespace(id=op.id, opType=lambda: op.primitive.name)
