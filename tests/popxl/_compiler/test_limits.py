import pytest

import popxl
from popxl import ops
from popxl.errors import popart_exception
from tests.harness import run, store


@pytest.mark.parametrize(
    ("shape", "message"),
    [((1,) * 63, "63 axes"), ((2, -3), "negative length"), ((2**32, 2**32), r"limit is 2\*\*48")],
)
def test_shapes(ir, shape, message):
    store(ops.init(shape, popxl.float32))
    with pytest.raises(popart_exception, match=message):
        popxl.Session(ir)


def test_the_most_axes_stream_on_several_replicas_and_transfers(ir):
    ir.replication_factor = ir.num_host_transfers = 2
    sink = store(ops.init((1,) * 62, popxl.float32))
    assert run(ir)[0][sink].shape == (2, 2) + (1,) * 62


@pytest.mark.parametrize(
    "rank", [ops.argmax, ops.argmin, ops.median, lambda x: ops.topk(x, 1, 0, True, True)]
)
def test_positions_that_int32_cannot_hold(ir, rank):
    rank(ops.init((2**31 - 1,), popxl.float32))
    with pytest.raises(popart_exception, match="Positions are int32"):
        rank(ops.init((2**31 + 1,), popxl.float32))


def test_replicas():
    with pytest.raises(ValueError, match="at most 1,048,576"):
        popxl.Ir(10**9)


def nested(ir, levels, use):
    x = popxl.constant(0.0)
    graph = ir.create_graph(lambda x: x + 1, x)
    for _ in range(levels):
        graph = ir.create_graph(lambda x, inner: use(inner, x), x, graph)
    return store(*ops.call(graph, x))


def test_calls_that_multiply(ir):
    nested(ir, 40, lambda graph, x: ops.call(graph, *ops.call(graph, x)))
    with pytest.raises(popart_exception, match="limit is 10,000,000"):
        popxl.Session(ir)


@pytest.mark.parametrize("levels", [100, 600])
def test_nesting(ir, levels):
    nested(ir, levels, lambda graph, x: ops.repeat(graph, 1, x))
    with pytest.raises(popart_exception, match=f"nested {levels + 1} deep.*setrecursionlimit"):
        popxl.Session(ir)
