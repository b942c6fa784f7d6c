import numpy as np
import pytest

import popxl
from popxl import ops
from popxl_addons import performance_utils as flops


def zeros(*shape):
    return popxl.variable(np.zeros(shape, "float32"))


@pytest.mark.parametrize(
    ("lhs", "rhs", "count"),
    [
        ((3,), (3,), 6),
        ((2, 3), (3,), 12),
        ((3,), (3, 4), 24),
        ((2, 3), (3, 4), 48),
        ((5, 1, 2, 3), (7, 3, 4), 1680),
    ],
)
def test_a_matmul_is_one_op_of_any_rank(lhs, rhs, count):
    with popxl.Ir().main_graph as graph:
        zeros(*lhs) @ zeros(*rhs)
    assert flops.evaluate_FLOPs(graph) == {"MatMul": {100: count}, "TOT": count}
    assert flops.matmul_flops(*graph._pb_graph.getOps()) == count


def test_only_arithmetic_and_norms_count_but_every_op_takes_an_id():
    with popxl.Ir().main_graph as graph:
        x, v = zeros(2, 6), zeros(6)
        ops.gelu((x + v.T - 1) * x / v)
        ops.layer_norm(x, v, v)
        ops.group_norm(zeros(2, 6, 5), v, v, 3)
    assert flops.evaluate_FLOPs(graph) == {
        "Add": {101: 12},
        "Sub": {102: 12},
        "Mul": {103: 12},
        "Div": {104: 12},
        "GroupNormalization": {106: 36 + 4 + 48, 107: 30 + 12 + 240},
        "TOT": 418,
    }


@pytest.fixture
def nested():
    ir = popxl.Ir(4)
    with ir.main_graph:
        x = zeros(2, 2)
        body = ir.create_graph(lambda t: t @ t + t, x)
        ops.call(body, x)
        loop = ops.repeat_with_info(body, 10, x)
    return ir, body, loop


def test_calls_and_loops_nest_their_graphs(nested):
    ir, body, loop = nested
    (inner,) = loop.called_graph._pb_graph.getOps()
    counts = flops.evaluate_FLOPs(ir.main_graph)
    assert counts["MatMul"] == {
        f"Call_102({body.name})": {100: 16},
        f"Loop_{loop._op.id}({loop.called_graph.name})": {f"Call_{inner.id}({body.name})": {100: 160}},
    }
    assert counts["TOT"] == 11 * 20
    assert flops.evaluate_ir_FLOPs(ir)["Add"][f"Call_102({body.name})"] == {101: 16}
    assert flops.total_FLOPs(ir) == 4 * 11 * 20


def table(capsys):
    header, _, *rows = capsys.readouterr().out.splitlines()
    return [[cell.strip() for cell in line.split("|")] for line in (header, *rows)]


def test_tables_descend(nested, capsys):
    ir, body, _ = nested
    counts = flops.evaluate_FLOPs(ir.main_graph)
    flops.print_FLOPs(counts, numerical_format="K")
    assert table(capsys) == [
        ["Op Type", "FLOPs", "%"],
        ["MatMul", "0.176E+03", "80.00"],
        ["Add", "0.044E+03", "20.00"],
    ]
    flops.print_FLOPs(counts, "flat")
    header, *rows = table(capsys)
    assert header == ["Op Type", "FLOPs", "Op Name"]
    assert [(kind, float(count)) for kind, count, _ in rows] == [
        ("MatMul", 160),
        ("Add", 40),
        ("MatMul", 16),
        ("Add", 4),
    ]
    assert rows[-1][-1] == f"Call_102({body.name})/101"
    with pytest.raises(ValueError, match="mode"):
        flops.print_FLOPs(counts, "tree")


@pytest.mark.parametrize(
    ("value", "style", "text"),
    [
        (45000, "nearest3", "45.000E+03"),
        (250, "nearest3", "0.250E+03"),
        (0, "nearest3", "0.000E+00"),
        (45000, "M", "0.045E+06"),
        (3e12, "G", "3000.000E+09"),
        (3e12, "T", "3.000E+12"),
    ],
)
def test_formats(value, style, text):
    assert flops.format_flops_scientific(value, style) == text


def test_an_unknown_format_is_refused():
    with pytest.raises(ValueError, match="nearest3"):
        flops.format_flops_scientific(1, "P")
