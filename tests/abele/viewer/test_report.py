import html

import numpy as np
import pytest

import abele
import popxl
from popxl import ops
from tests.abele.viewer.programs import WIDTH, block, compressed_weight, data_of, ir_of


def described(build, replicas=1):
    return data_of(abele.inspect(ir_of(build, replicas)).html)


def products(data):
    return [op for graph in data["graphs"] for op in graph["ops"] if op["type"] == "MatMul"]


def call(function, *arguments):
    return ops.call(popxl.gir().create_graph(function, *arguments), *arguments)[0]


def repeat(function, *arguments):
    return ops.repeat(popxl.gir().create_graph(function, *arguments), 5, *arguments)[0]


def branch(function, x, weight):
    graphs = popxl.gir().create_graph(function, x, weight), popxl.gir().create_graph(ops.relu, x)
    return ops.conditional(ops.greater(ops.sum(x), popxl.constant(0.0)), *graphs, [x, weight], [x])[0]


def both_branches(function, x, then_weight, else_weight):
    graph = popxl.gir().create_graph(function, x, then_weight)
    return ops.conditional(popxl.constant(True), graph, graph, [x, then_weight], [x, else_weight])[0]


def test_flops_memory_shapes_and_source_lines():
    data = described(lambda x: repeat(block, x, popxl.variable(np.eye(WIDTH, dtype=np.float32), name="w")))
    main, body = data["graphs"]
    (product,) = products(data)
    assert product["flops"] == 2 * 2 * WIDTH * WIDTH
    assert main["flops"] == 5 * (product["flops"] + 2 * WIDTH)
    assert [(op["calls"], op["flops"]) for op in main["ops"] if op["type"] == "Loop"] == [
        ([1], main["flops"])
    ]
    assert [body["tensors"][i]["type"] for i in product["inputs"]] == ["float32 (2, 64)", "float32 (64, 64)"]
    assert product["code"] == "return x + ops.gelu(x @ weight)"
    assert product["source"] == f"programs.py:{block.__code__.co_firstlineno + 1} in block"
    assert data["memory"]["Variables, remote buffers and inputs"] == 4 * (WIDTH + 2) * WIDTH
    assert (product["kernel"], product["unfused"]) == (None, None)


def test_groupings_and_sharding():
    def build(x):
        pairs = popxl.gir().replica_grouping(stride=2, group_size=2)
        popxl.variable(np.ones((2, 5), np.float16), name="grouped", replica_grouping=pairs)
        popxl.remote_variable(np.ones(3, np.float32), popxl.remote_buffer((3,), popxl.float32), name="remote")
        popxl.replica_sharded_variable(np.ones(8, np.float32), name="sharded")
        return x

    fields = ("name", "bytes", "groups", "groupSize", "stride", "shards", "remote")
    assert [tuple(v[field] for field in fields) for v in described(build, 4)["variables"]] == [
        ("grouped", 20, 2, 2, 2, 1, False),
        ("remote", 12, 1, 4, 1, 1, True),
        ("sharded", 32, 1, 4, 1, 4, False),
    ]


@pytest.mark.parametrize("through", [call, repeat, branch])
@pytest.mark.parametrize("replicas", [1, 2])
def test_a_fused_product_names_its_kernel(through, replicas):
    (product,) = products(described(lambda x: through(block, x, compressed_weight().T), replicas))
    assert (product["kernel"], product["unfused"]) == ("int4_matmul", None)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda x: x @ (compressed_weight() * 2).T, "Mul, at test_report.py:"),
        (lambda x: call(block, x, call(ops.relu, compressed_weight())), "Relu, at "),
        (lambda x: branch(block, x, ops.relu(compressed_weight())), "Relu, at "),
        (lambda x: both_branches(block, x, compressed_weight(), -compressed_weight()), "Neg, at "),
        (lambda x: repeat(lambda x, w: (x @ w, w), x, compressed_weight()), "Loop, at test_report.py:"),
        (lambda x: compressed_weight() @ compressed_weight(), "Both operands"),
    ],
)
def test_an_unfused_product_says_why(build, reason):
    (product,) = products(described(build))
    assert product["unfused"].startswith(reason)


def test_a_graph_that_is_fused_at_one_call_and_not_at_another():
    def build(x):
        weight = compressed_weight()
        graph = popxl.gir().create_graph(block, x, weight)
        return ops.call(graph, *ops.call(graph, x, weight), -weight)[0]

    (product,) = products(described(build))
    assert product["kernel"] == "int4_matmul" and product["unfused"].startswith("Neg, at ")


def test_what_follows_a_fused_product_is_not_blamed():
    data = described(lambda x: x @ compressed_weight() @ x.T)
    assert [product["unfused"] for product in products(data)] == [None, None]


def test_without_native_kernels(monkeypatch):
    monkeypatch.setenv("ABELE_KERNEL", "xla")
    (product,) = products(described(lambda x: x @ compressed_weight()))
    assert product["kernel"] is None and "No native kernel" in product["unfused"]


def test_a_program_that_does_not_compile_is_still_shown():
    data = described(lambda x: repeat(ops.transpose, x))
    assert "cannot be carried" in data["error"] and len(data["graphs"]) == 2


def test_without_compiling():
    data = data_of(abele.inspect(ir_of(lambda x: x @ compressed_weight()), compile=False).html)
    assert (data["isCompiled"], data["memory"]) == (False, {})
    assert [(op["flops"], op["unfused"]) for op in products(data)] == [(4 * WIDTH * WIDTH, None)]


def test_a_session_gives_the_same_page_for_a_file_or_a_notebook(tmp_path):
    ir = ir_of(ops.relu)
    report = abele.inspect(ir, title="größe")
    assert not ir._has_session
    abele.inspect(popxl.Session(ir), title="größe").save(tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text("utf-8") == report.html
    assert f'srcdoc="{html.escape(report.html)}"' in report._repr_html_()
    assert "Copyright (c) 2012-2014 Chris Pettitt" in report.html
    with pytest.raises(TypeError, match="not Graph"):
        abele.inspect(ir.main_graph)
