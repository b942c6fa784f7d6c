import numpy as np
import pytest

import popart
import popxl
from popxl import TensorByRef, ops
from tests.harness import evaluate, op_types, run, store

INT = popxl.TensorSpec((), popxl.int32)


def test_carried_values_move_at_once():
    def build(one):
        graph = popxl.gir().create_graph(lambda a, b: (b, a + b), one, one)
        idle = popxl.gir().create_graph(lambda a: a + 1, one)
        return *ops.repeat(graph, 10, one, one), *ops.repeat(graph, 0, 5, 6), *ops.repeat(idle, 10**6, 0)

    assert evaluate(build, np.array(1, np.int32)) == [89, 144, 5, 6, 10**6]


def test_writes_to_each_kind_of_input(ir):
    def body(
        updated: TensorByRef, replaced: TensorByRef, total, kept: TensorByRef, private, read: TensorByRef
    ):
        for t in (updated, replaced, kept, private):
            t += 1
        return updated, replaced * 10, total + private + read

    variables = [popxl.variable(0) for _ in range(6)]
    with popxl.in_sequence():
        site = ops.repeat_with_info(ir.create_graph(body, *variables), 3, *variables)
        streams = [store(t) for t in site.outputs]
    assert [site._op.modifiesIndex(i) for i in range(2, 8)] == [True, True, False, True, False, False]
    outputs, session = run(ir)
    assert [outputs[stream] for stream in streams] == [3, 1110, 3]
    assert [session.get_tensor_data(v) for v in variables] == [3, 111, 0, 3, 0, 0]


def test_the_site_describes_a_wrapper(ir):
    graph = ir.create_graph(ops.add, INT, INT)
    x, y = popxl.variable(1, name="x"), popxl.variable(2, name="y")
    site = ops.repeat_with_info(graph, 2, x, y)
    wrapper = site.called_graph
    assert graph.name in wrapper.name and "__loop_wrapper" in wrapper.name
    assert (op_types(ir.main_graph), op_types(wrapper), len(ir.main_graph.tensors)) == (["Loop"], ["Call"], 3)
    assert [t.dtype for t in wrapper.inputs[:2]] == [popxl.int32, popxl.bool]
    assert [t.name for t in wrapper.inputs[2:]] == ["x", "y"]
    assert (site.inputs, site.parent_input(3), site.parent_to_graph(y)) == ((x, y), y, wrapper.inputs[3])
    assert site.graph_to_parent(wrapper.outputs[1]) is site.parent_output(0)
    assert (site.graph_to_parent_output_index(1), site.parent_to_graph_output_index(1)) == (0, 2)
    with pytest.raises(IndexError):
        site.parent_input(1)
    with pytest.raises(ValueError):
        site.graph_to_parent(graph.inputs[0])


def test_loops_that_are_refused(ir):
    with pytest.raises(ValueError, match=r"^Repeat count must be >= 0"):
        ops.repeat(ir.create_empty_graph(), -1)
    with pytest.raises(ValueError, match=r"^To repeat the subgraph"):
        ops.repeat(ir.create_graph(lambda x: (x, x), INT), 1)
    ops.repeat(ir.create_graph(lambda x: x.reshape((1,)), INT), 2, 0)
    with pytest.raises(popart.popart_exception, match="cannot be carried"):
        popxl.Session(ir)
