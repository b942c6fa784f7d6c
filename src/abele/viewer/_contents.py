"""What a report says about a program, as plain data for the page."""

import linecache
import math
import textwrap
from typing import Any

import jax

import popxl
from abele.viewer._fusion import unfused_products
from abele_kernels import kernel_name
from popxl.analysis import Analysis, analyse, graphs_called_by, graphs_run_by, is_resident, shard_count
from popxl.extend import Op, ops_of
from popxl.tensor import Constant, Variable
from popxl_addons.performance_utils import evaluate_FLOPs

Json = dict[str, Any]
Program = popxl.Ir | popxl.Session | popxl.SessionRequest


def contents(program: Program, compile: bool) -> Json:
    """The graphs that the main graph reaches, the variables, and what compiling shows."""
    ir = program if isinstance(program, popxl.Ir) else program.ir
    graphs = graphs_run_by(ir)
    analysis = analyse(program) if compile else Analysis()
    describer = _Describer(graphs, analysis)
    return {
        "graphs": [describer.graph(graph) for graph in graphs],
        "variables": [_variable(v) for v in ir.main_graph.variables],
        "replicas": ir.replication_factor,
        "flopsByType": {kind: _total(counts) for kind, counts in describer.flops[ir.main_graph].items()},
        "memory": analysis.memory,
        "device": jax.devices()[0].device_kind,
        "kernelPath": kernel_name(),
        "isCompiled": compile and not analysis.error,
        "error": analysis.error,
    }


def _total(counts: Any) -> int:
    return sum(map(_total, counts.values())) if isinstance(counts, dict) else counts


def _bytes(t: popxl.Tensor, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * t.dtype.as_numpy().itemsize


def _variable(v: Variable) -> Json:
    grouping = v.replica_grouping
    return {
        "name": v.name,
        "type": f"{v.dtype.name} {v.shape}",
        "bytes": _bytes(v, v.shape_on_host),
        "groups": grouping.num_groups,
        "groupSize": grouping.group_size,
        "stride": grouping.stride if grouping.is_const else None,
        "shards": shard_count(v),
        "remote": not is_resident(v),
    }


def _tensor(t: popxl.Tensor) -> Json:
    kind = "variable" if isinstance(t, Variable) else "constant" if isinstance(t, Constant) else "tensor"
    shard = f", a shard of {t.meta_shape}" if t.meta_shape else ""
    return {"name": t.name, "type": f"{t.dtype.name} {t.shape}{shard}", "kind": kind}


class _Describer:
    """Ops name tensors and graphs by their positions in the lists of the page."""

    def __init__(self, graphs: list[popxl.Graph], analysis: Analysis) -> None:
        self._positions = {graph: index for index, graph in enumerate(graphs)}
        self._analysis = analysis
        self._unfused = unfused_products(graphs, analysis)
        self.flops = {graph: evaluate_FLOPs(graph) for graph in graphs}
        self._totals = {graph: counts.pop("TOT") for graph, counts in self.flops.items()}

    def graph(self, graph: popxl.Graph) -> Json:
        used = (t for op in ops_of(graph) for t in (*op.inputs, *op.outputs))
        tensors = {t: i for i, t in enumerate(dict.fromkeys((*graph.inputs, *used, *graph.outputs)))}
        return {
            "name": graph.name or "main",
            "tensors": [_tensor(t) for t in tensors],
            "outputs": [tensors[t] for t in graph.outputs],
            "flops": self._totals[graph],
            "ops": [self._op(op, tensors) for op in ops_of(graph)],
        }

    def _op(self, op: Op, tensors: dict[popxl.Tensor, int]) -> Json:
        callees = graphs_called_by(op)
        settings = {k: v for k, v in op.attrs.items() if v is not None and not isinstance(v, popxl.Graph)}
        return {
            "type": op.primitive.name,
            "id": op.id,
            "inputs": [tensors[t] for t in op.inputs],
            "outputs": [tensors[t] for t in op.outputs],
            "calls": [self._positions[graph] for graph in callees],
            "settings": {key: textwrap.shorten(str(value), 200) for key, value in settings.items()},
            "source": str(op.source),
            "code": linecache.getline(op.source.file, op.source.line).strip(),
            "flops": self._flops(op, callees),
            "kernel": self._analysis.kernels.get(op),
            "unfused": self._unfused.get(op),
        }

    def _flops(self, op: Op, callees: list[popxl.Graph]) -> int:
        if len(callees) == 1:
            return self._totals[callees[0]] * op.attrs.get("count", 1)
        return self.flops[op.graph].get(op.primitive.name, {}).get(op.id, 0)
