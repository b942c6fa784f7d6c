import numpy as np
import pytest

import popxl
import popxl_addons as addons
from popxl import ops
from popxl_addons.transforms.repeat_graph import repeat_graph
from tests.harness import evaluate, graph_count, load, store


def test_the_main_graph_streams_and_updates_on_every_iteration():
    ir = popxl.Ir()
    ir.num_host_transfers = 4
    with ir.main_graph, popxl.in_sequence():
        source, x = load((2,))
        total = popxl.variable(np.zeros(2, np.float32), name="total")
        ops.add_(total, x * 2)
        sink = store(total)
    body = repeat_graph(ir.main_graph, 4)

    assert graph_count(ir) == 3
    assert total in ir.main_graph and x in body
    data = np.arange(8, dtype=np.float32).reshape(4, 2)
    with popxl.Session(ir, "ipu_model") as session:
        np.testing.assert_array_equal(session.run({source: data})[sink], 2 * data.cumsum(0))
        np.testing.assert_array_equal(session.get_tensor_data(total), 2 * data.sum(0))


def test_the_schedule_lists_the_moved_ops_in_their_order():
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        v = popxl.variable(1.0)
        v * 2, v - 1, v + 3
    schedule = repeat_graph(ir.main_graph, 2)._pb_graph.getOpSchedule()
    assert [op.opType() for op in schedule] == ["Mul", "Sub", "Add"]


@pytest.mark.parametrize("count", [1, 0])
def test_a_count_of_at_most_one_changes_nothing(count):
    ir = popxl.Ir()
    with ir.main_graph:
        y = popxl.variable(1.0) + 1
    assert repeat_graph(ir.main_graph, count) is ir.main_graph
    assert y in ir.main_graph and graph_count(ir) == 1


def test_a_seed_variable_advances_over_iterations_and_runs():
    ir = popxl.Ir(2)
    with ir.main_graph:
        variable, seed = addons.seed_variable(7)
        seed += 1
    repeat_graph(ir.main_graph, 5)
    with popxl.Session(ir, "ipu_model") as session:
        session.run()
        session.run()
    np.testing.assert_array_equal(session.get_tensor_data(variable), popxl.create_seeds(7, replicas=2) + 10)


def test_a_subgraph_returns_the_outputs_of_its_last_iteration():
    def step(counter: popxl.TensorByRef, factor):
        return ops.add_(counter, popxl.constant(1.0)) * factor, factor

    def build(counter, factor):
        graph = popxl.gir().create_graph(step, counter, factor)
        outputs = ops.call(graph, counter, factor)
        repeat_graph(graph, 3)
        return *outputs, counter

    assert evaluate(build, np.float32([1]), np.float32([10])) == [40, 10, 4]
