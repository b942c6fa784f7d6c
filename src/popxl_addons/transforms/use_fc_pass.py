"""Recording whether an IPU would plan matmuls as fully connected layers. It changes no result."""

import popxl
from popxl.extend import graphs_of, ops_of

__all__ = ["disable_fc_pass", "enable_fc_pass"]


def _record(ir: popxl.Ir, enabled: bool) -> None:
    for graph in graphs_of(ir.main_graph):
        for op in ops_of(graph):
            if op.primitive.name == "MatMul":
                op.hints["use_fully_connected_pass"] = enabled


def enable_fc_pass(ir: popxl.Ir) -> None:
    """Set the flag on every matmul that `ir` has so far."""
    _record(ir, True)


def disable_fc_pass(ir: popxl.Ir) -> None:
    """Clear the flag on every matmul that `ir` has so far."""
    _record(ir, False)
