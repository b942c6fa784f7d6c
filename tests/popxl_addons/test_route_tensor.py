import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.extend import ops_of
from popxl_addons import is_subgraph, route_tensor_into_graph
from popxl_addons.route_tensor import called_graph_paths, connect_loop_op, connect_tensor_to_ops_on_path
from tests.harness import evaluate, store

TEN = np.float32([10])


def empty_graphs(count):
    return [popxl.gir().create_empty_graph() for _ in range(count)]


def test_is_subgraph_follows_calls_and_loops_downwards():
    with popxl.Ir().main_graph as main:
        outer, inner, uncalled = empty_graphs(3)
        ops.call(outer)
        with outer:
            ops.repeat(inner, 2)
    assert is_subgraph(main, main) and is_subgraph(main, outer) and is_subgraph(main, inner)
    assert not (is_subgraph(inner, outer) or is_subgraph(main, uncalled))


def test_a_tensor_of_the_graph_is_returned_as_it_is():
    with popxl.Ir().main_graph as main:
        v = popxl.variable(1.0)
        assert route_tensor_into_graph(v) is v
    assert main.inputs == ()


@pytest.mark.parametrize(("modified", "expected"), [(True, 17), (False, 10)])
def test_every_path_is_connected_with_one_input_a_graph(modified, expected):
    def build(x):
        left, right, leaf = empty_graphs(3)
        ops.call(left)
        ops.repeat(right, 3)
        with left:
            ops.call(leaf)
        with right:
            ops.repeat(leaf, 2)
        with leaf:
            local = route_tensor_into_graph(x, modified=modified)
            assert route_tensor_into_graph(x, modified=modified) is local
            local += 1
        assert [len(graph.inputs) for graph in (left, right, leaf)] == [1, 1, 1]
        return x

    assert evaluate(build, TEN) == expected


def test_a_graph_called_while_empty_can_gain_outputs():
    def build(x):
        (graph,) = empty_graphs(1)
        site = ops.call_with_info(graph)
        local = route_tensor_into_graph(x, graph)
        with graph:
            popxl.graph_output(local * 2)
        return site.outputs[0]

    assert evaluate(build, TEN) == 20


def test_an_input_that_has_the_tensor_is_reused():
    def build(x):
        graph = popxl.gir().create_graph(lambda a: None, x)
        ops.repeat(graph, 4, x)
        with graph:
            local = route_tensor_into_graph(x, modified=True)
            assert graph.inputs == (local,)
            local += 1
        return x

    assert evaluate(build, TEN) == 14


def test_an_input_that_another_site_feeds_differently_is_not_reused():
    def build(x):
        graph = popxl.gir().create_graph(lambda a: None, x)
        sites = [ops.call_with_info(graph, x), ops.call_with_info(graph, x + 5)]
        with graph:
            popxl.graph_output(graph.inputs[0] - route_tensor_into_graph(x))
        return [site.outputs[0] for site in sites]

    assert evaluate(build, TEN) == [0, 5]


def test_a_routed_tensor_is_not_carried_by_a_loop():
    def build(x):
        graph = popxl.gir().create_graph(lambda total: total * 2, x)
        (total,) = ops.repeat(graph, 3, x * 0.5)
        with graph:
            counter = route_tensor_into_graph(x, modified=True)
            counter += 1
        return total, x

    assert evaluate(build, TEN) == [40, 13]


def test_a_call_waits_for_a_tensor_that_is_made_after_it():
    ir = popxl.Ir()
    with ir.main_graph:
        graph = ir.create_graph(lambda: popxl.constant(1.0) + 1)
        site = ops.call_with_info(graph)
        early = store(site.outputs[0])
        late = popxl.variable(3.0) * 2
        with graph:
            routed = store(route_tensor_into_graph(late))
    with popxl.Session(ir) as session:
        assert session.run() == {early: 2, routed: 6}
    with pytest.raises(ValueError, match="has to run before it is made"):
        route_tensor_into_graph(site.outputs[0], graph)


def test_time_does_not_grow_with_the_number_of_paths():
    with popxl.Ir().main_graph as main:
        v = popxl.variable(1.0)
        chain = empty_graphs(60)
        for caller, callee in zip([main, *chain], chain, strict=False):
            with caller:
                ops.call(callee)
                ops.call(callee)
        assert route_tensor_into_graph(v, chain[-1]) is chain[-1].inputs[0]


def test_paths_can_be_connected_one_at_a_time():
    def build(x):
        main, (called, looped) = popxl.gcg(), empty_graphs(2)
        ops.call(called)
        ops.call(called)
        ops.repeat(looped, 3)
        inputs = {}
        (local,) = {
            connect_tensor_to_ops_on_path(p, x, inputs, True) for p in called_graph_paths(main, called)
        }
        with called:
            local += local
        with looped:
            ops.add_(connect_loop_op(ops_of(main)[-1], x, inputs, True), popxl.constant(1.0))
        return x

    assert evaluate(build, TEN) == 43


def test_a_graph_without_a_path_is_refused_and_left_alone():
    with popxl.Ir().main_graph:
        v = popxl.variable(1.0)
        uncalled, branch, other = empty_graphs(3)
        ops.conditional(popxl.constant(True), branch, other)
        with pytest.raises(ValueError, match=r"is not in the graph.*is not in a known parent graph"):
            route_tensor_into_graph(v, uncalled)
        with pytest.raises(ValueError, match="through a conditional"):
            route_tensor_into_graph(v, branch)
    assert uncalled.inputs == branch.inputs == ()
