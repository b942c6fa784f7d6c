import numpy as np
import pytest

import popart
import popxl
import popxl_addons as addons
from popxl import ops
from tests.harness import evaluate, gradients, load, run, store

INT = popxl.TensorSpec((), popxl.int32)


def test_each_replica_chooses_and_each_branch_has_its_own_arguments():
    def build(condition, x):
        graph = popxl.gir().create_graph(ops.negate, x)
        return ops.conditional(condition, graph, graph, [x], else_inputs_dict={graph.inputs[0]: 9})[0]

    result = evaluate(build, np.array([[True], [False]]), np.array([1, 2], np.int32), replicas=2)
    assert result.tolist() == [-1, -9]


@pytest.mark.parametrize("replicas", [1, 4])
def test_streams_buffers_and_collectives_inside_nested_control_flow(ir, replicas):
    steps = 5
    ir.replication_factor, ir.num_host_transfers = replicas, 2 * steps
    choices, data = popxl.h2d_stream((), popxl.bool), popxl.h2d_stream((), popxl.int32)
    sink = popxl.d2h_stream((), popxl.int32)
    buffer = popxl.remote_buffer((), popxl.int32)
    total = popxl.remote_variable(0, buffer, retrieval_mode="all_replicas")

    def consume(scale):
        value = ops.remote_load(buffer, 0) + ops.host_load(data) * scale
        ops.remote_store(buffer, 0, value)
        ops.host_store(sink, value)

    def twice(scale):
        ops.repeat(ir.create_graph(consume, scale), 2, scale)

    def step():
        chosen = ops.host_load(choices)
        votes = ops.collectives.replicated_all_reduce(ops.cast(chosen, popxl.int32))
        ops.conditional(chosen, ir.create_graph(twice, votes), ir.create_empty_graph(), [votes])

    with popxl.in_sequence():
        ops.repeat(ir.create_graph(step), steps)

    rng = np.random.default_rng(1)
    taken = rng.random((2 * steps, replicas)) < 0.6
    taken[1] = False
    values = rng.integers(1, 9, taken.shape)
    stored = np.full(taken.shape, -1, np.int32)
    with popxl.Session(ir, "ipu_model") as session:
        session.run_with_outputs({choices: taken.squeeze(), data: values.squeeze()}, {sink: stored.squeeze()})
    for replica, final in enumerate(session.get_tensor_data(total).reshape(replicas)):
        scales = taken[:steps].sum(axis=1)[taken[:steps, replica]].repeat(2)
        sums = np.cumsum(scales * values[: len(scales), replica]).tolist()
        assert stored[:, replica].tolist() == sums + [-1] * (2 * steps - len(sums))
        assert final == sums[-1]


def test_a_collective_inside_a_branch_that_whole_groups_take():
    def build(condition, x):
        ir = popxl.gir()
        pairs = ir.replica_grouping(group_size=2)
        summed = ir.create_graph(lambda x: ops.collectives.replicated_all_reduce(x, group=pairs), x)
        return ops.conditional(condition, summed, ir.create_graph(ops.negate, x), [x], [x])[0]

    result = evaluate(
        build, np.array([False, False, True, True]), np.arange(1, 5, dtype=np.int32), replicas=4
    )
    assert result.tolist() == [-1, -2, 7, 7]


def test_the_gradient_passes_through_the_branch_taken():
    def choose(condition, x, y):
        ir = popxl.gir()
        cube, root = (
            ir.create_graph(lambda x: x * x * x, x),
            ir.create_graph(lambda x, y: x * ops.sqrt(y), x, y),
        )
        return ops.conditional(condition, cube, root, [x], [x, y])

    x, y = np.array([2, 3], np.float32), np.array([-1, 4], np.float32)
    dx, dy = gradients(choose, [np.array([True, False]), x, y], [np.ones(2, np.float32)], [1, 2], replicas=2)
    assert (dx.tolist(), dy.tolist()) == ([12, 2], [0, 0.75])


def test_conditional_site_info(ir):
    then, otherwise = ir.create_graph(ops.add, INT, INT), ir.create_graph(ops.negate, INT)
    condition, x, y = popxl.constant(True), popxl.constant(1), popxl.constant(2)
    site = ops.conditional_with_info(condition, then, otherwise, [x, x], [y])
    assert (site.called_graph, site.inputs) == ((then, otherwise), (condition, x, x, y))
    assert [site.graph_to_parent_input_index(0, side) for side in (True, False)] == [1, 3]
    assert [site.parent_to_graph_input_index(i) for i in (1, 2, 3)] == [0, 1, 0]
    assert [site.is_parent_index_in_then_branch(i) for i in (2, 3)] == [True, False]
    assert site.parent_to_graph(y) is otherwise.inputs[0]
    assert site.graph_to_parent(otherwise.outputs[0]) is site.outputs[0]
    assert (
        site.graph_to_parent_output_index(0, False)
        == site.parent_to_graph_output_index(0, then_branch=True)
        == 0
    )
    for method, *arguments in [
        (site.parent_to_graph_output_index, 1, False),
        (site.graph_to_parent_input_index, 1, False),
        (site.parent_to_graph_input_index, 0),
        (site.is_parent_index_in_then_branch, 4),
        (site.graph_to_parent_output_index, 1),
        (site.parent_to_graph_output_index, -1),
    ]:
        with pytest.raises(IndexError):
            method(*arguments)
    with pytest.raises(NotImplementedError):
        site.set_parent_input_modified(x)


def test_conditionals_that_are_refused(ir):
    def by_ref(x: popxl.TensorByRef):
        return x

    condition, x = load((), popxl.bool)[1], popxl.constant(1)
    same = ir.create_graph(ops.identity, INT)
    with pytest.raises(ValueError, match="outputs"):
        ops.conditional(condition, same, ir.create_empty_graph(), [x])
    with pytest.raises(ValueError, match="not in the else_branch graph"):
        ops.conditional(condition, same, same, [x], else_inputs_dict={x: x})
    with pytest.raises(NotImplementedError):
        ops.conditional(condition, same, ir.create_graph(by_ref, INT), [x], [x])
    store(*ops.conditional(condition, same, ir.create_graph(ops.flatten, INT), [x], [x]))
    with pytest.raises(popart.popart_exception, match="does not match"):
        run(ir)


@pytest.mark.parametrize("use", ["branch", "nested branch", "loop body", "recomputed"])
def test_a_gradient_uses_what_was_loaded_at_the_time(ir, use):
    def choosing(graph):
        other = ir.create_graph(ops.negate, x)
        return ir.create_graph(lambda t: ops.conditional(popxl.constant(False), other, graph, [t], [t]), x)

    ir.num_host_transfers = 2
    buffer, stream = popxl.remote_buffer((), popxl.float32), popxl.h2d_stream((), popxl.float32)
    x = popxl.variable(1.0)
    with popxl.in_sequence():
        graph = ir.create_graph(lambda t: t * (ops.remote_load(buffer, 0) * ops.host_load(stream)), x)
        if use.endswith("branch"):
            graph = choosing(choosing(graph) if use == "nested branch" else graph)
        if use == "loop body":
            ops.repeat(graph, 0, x)
        backward = addons.autodiff(graph)
        backward = addons.recompute_graph(backward) if use == "recomputed" else backward
        if use == "loop body":
            assert len(ops.repeat(graph, 0, x)) == 1
        ops.remote_store(buffer, 0, popxl.constant(3.0))
        forward = ops.call_with_info(graph, x)
        ops.remote_store(buffer, 0, popxl.constant(5.0))
        dx = store(*backward.call(1.0, args=backward.grad_graph_info.inputs_dict(forward)))
    assert run(ir, {stream: np.float32([10, 100])})[0][dx][0] == 30
