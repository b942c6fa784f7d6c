"""Counting the floating-point operations of one run."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import popxl
from popxl.extend import Op, ops_of
from popxl.utils import table_to_string

__all__ = [
    "elementwise_binary_flops",
    "evaluate_FLOPs",
    "evaluate_ir_FLOPs",
    "format_flops_scientific",
    "group_norm_flops",
    "matmul_flops",
    "print_FLOPs",
    "total_FLOPs",
]

# Each value is a count, or a breakdown in turn.
Breakdown = dict[Any, Any]

_TOTAL = "TOT"
_EXPONENTS = {"K": 3, "M": 6, "G": 9, "T": 12}


def _record(op: Any) -> Op:
    """The record of an op, which programs get wrapped from `graph._pb_graph.getOps()`."""
    return op if isinstance(op, Op) else op._op


def matmul_flops(op: Any) -> int:
    """A multiplication and an addition for each term of each element of a matmul's result."""
    record = _record(op)
    return 2 * record.inputs[0].shape[-1] * record.output.nelms


def elementwise_binary_flops(op: Any) -> int:
    """One for each element of the result."""
    return _record(op).output.nelms


def group_norm_flops(op: Any) -> int:
    """An estimate for a group or layer norm: its statistics, and four for each element."""
    record = _record(op)
    x, groups = record.inputs[0], record.attrs["num_groups"]
    return 3 * (math.prod(x.shape[-2:]) // groups) + 2 * x.shape[0] * groups + 4 * x.nelms


_COUNTERS: dict[str, Callable[[Op], int]] = {
    "MatMul": matmul_flops,
    "GroupNormalization": group_norm_flops,
    **dict.fromkeys(("Add", "Sub", "Mul", "Div"), elementwise_binary_flops),
}


def _times(breakdown: Breakdown, factor: int) -> Breakdown:
    return {k: _times(v, factor) if isinstance(v, dict) else v * factor for k, v in breakdown.items()}


def _leaves(breakdown: Breakdown, prefix: str = "") -> Iterator[tuple[str, int]]:
    for key, value in breakdown.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def _by_type(graph: popxl.Graph) -> Breakdown:
    types: Breakdown = {}
    for op in ops_of(graph):
        kind = op.primitive.name
        if kind in _COUNTERS:
            types.setdefault(kind, {})[op.id] = _COUNTERS[kind](op)
        elif kind in ("Call", "Loop"):
            (callee,) = op.graphs
            trips = op.attrs["count"] if kind == "Loop" else 1
            for inner, counts in _by_type(callee).items():
                types.setdefault(inner, {})[f"{kind}_{op.id}({callee.name})"] = _times(counts, trips)
    return types


def evaluate_FLOPs(graph: popxl.Graph) -> Breakdown:
    """`{op type: {op id: count}, "TOT": total}` for one execution of `graph` on one replica.

    Matmuls, group and layer norms and the four arithmetic ops count. A call or a loop appears
    under each type as `"<Call or Loop>_<id>(<graph name>)"`, with its graph's counts for all its trips.
    """
    types = _by_type(graph)
    return types | {_TOTAL: sum(count for _, count in _leaves(types))}


def evaluate_ir_FLOPs(ir: popxl.Ir) -> Breakdown:
    """`evaluate_FLOPs` of the main graph, over all the replicas."""
    return _times(evaluate_FLOPs(ir.main_graph), ir.replication_factor)


def total_FLOPs(ir: popxl.Ir) -> int:
    """The count for one run, over all the replicas."""
    return evaluate_ir_FLOPs(ir)[_TOTAL]


def format_flops_scientific(val: float, format: str = "nearest3") -> str:
    """`val` as in `45.000E+03`. The exponent is that of K, M, G or T, or the nearest multiple of 3."""
    if format == "nearest3":
        exponent = 3 * round(math.floor(math.log10(abs(val))) / 3) if val else 0
    elif format in _EXPONENTS:
        exponent = _EXPONENTS[format]
    else:
        raise ValueError(f"The format must be 'nearest3', 'K', 'M', 'G' or 'T', not {format!r}.")
    return f"{val / 10**exponent:.3f}E{exponent:+03d}"


def print_FLOPs(flops_breakdown: Breakdown, mode: str = "type", numerical_format: str = "nearest3") -> None:
    """Print a breakdown, largest first, with a row for each op type or, in the mode `"flat"`, for each op."""
    types = {kind: counts for kind, counts in flops_breakdown.items() if kind != _TOTAL}
    if mode == "type":
        sums = {kind: sum(count for _, count in _leaves(counts)) for kind, counts in types.items()}
        total = sum(sums.values()) or 1
        last_column, rows = "%", [(kind, count, f"{100 * count / total:.2f}") for kind, count in sums.items()]
    elif mode == "flat":
        last_column = "Op Name"
        rows = [(kind, count, name) for kind, counts in types.items() for name, count in _leaves(counts)]
    else:
        raise ValueError(f"mode must be 'type' or 'flat', not {mode!r}.")
    rows.sort(key=lambda row: row[1], reverse=True)
    cells = [[kind, format_flops_scientific(count, numerical_format), last] for kind, count, last in rows]
    print(table_to_string([["Op Type", "FLOPs", last_column], *cells], delimiter=" | ", header=True), end="")
