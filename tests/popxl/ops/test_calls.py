import numpy as np
import pytest

import popart
import popxl
from popxl import ops
from tests.harness import evaluate, op_types, run, store

INT = popxl.TensorSpec((), popxl.int32)


def digits(a, b, c):
    return ops.identity(a * 100 + b * 10 + c, "number")


def bump(x):
    x += 1
    return x


def bump_by_ref(x: popxl.TensorByRef):
    return bump(x)


def test_arguments_are_flattened_converted_and_matched():
    def build(x):
        graph = popxl.gir().create_graph(digits, x, x, x)
        a, b, c = graph.inputs
        return [
            *ops.call(graph, [x, x], 3.9),
            *ops.call(graph, np.array([4, 5, 6])),
            *ops.call(graph, x, inputs_dict={c: 2, b: 1}),
            *ops.call(graph, inputs_dict={c: x, b: x, a: np.int64(0)}),
        ]

    assert evaluate(build, np.array(7, np.int32)) == [773, 456, 712, 77]


def test_arguments_that_are_refused(ir):
    graph = ir.create_graph(digits, INT, INT, INT)
    a, _, c = graph.inputs
    x = popxl.constant(1)
    for positional, by_input, error, message in [
        ((x, x, x, x), {}, ValueError, "^Too many inputs have been provided"),
        ((x, x, a), {}, ValueError, "not in the current graph"),
        ((x, x), {x: x}, ValueError, "not in the called graph"),
        ((x, x), {"c": x}, ValueError, "not in the called graph"),
        ((x, x), {graph.outputs[0]: x}, popart.popart_exception, "not an input"),
        ((x, x), {a: x}, ValueError, "^Graph input tensor is specified twice"),
        ((x, x, "a"), {}, TypeError, "'a'"),
        ((x, x, None), {}, TypeError, "None"),
        ((x, x), {c: []}, TypeError, "neither"),
        ((x,), {c: x}, ValueError, r"^Not enough inputs have been provided.*\['b'\].*\['a', 'c'\]"),
        ((x, x), {c: [1, 2]}, popart.popart_exception, r"\(2,\)"),
        ((x, x, popxl.constant(1.0)), {}, popart.popart_exception, "float32"),
    ]:
        with pytest.raises(error, match=message):
            ops.call(graph, *positional, inputs_dict=by_input)
    assert op_types(ir.main_graph) == []


def test_a_missing_input_keeps_its_place_and_fails_the_session(ir):
    graph = ir.create_graph(digits, INT, INT, INT)
    x = popxl.constant(1)
    site = ops.call_with_info(graph, 0, inputs_dict={graph.inputs[2]: x}, check_inputs=False)
    assert site.parent_input(2) is x
    with pytest.raises(popart.popart_exception, match="input b"):
        popxl.Session(ir)


def test_call_site_info(ir):
    graph = ir.create_graph(lambda a, b, c: (digits(a, b, c), c), INT, INT, INT)
    x, y = popxl.variable(1), popxl.variable(2)
    site = ops.call_with_info(graph, x, x, y)
    assert (site.called_graph, site.inputs, len(ir.main_graph.tensors)) == (graph, (x, x, y), 4)
    assert [t.name for t in site.outputs] == ["number", "c"]
    assert [site.graph_to_parent(t) for t in graph.outputs] == [site.parent_output(0), y]
    assert site.parent_to_graph(x) is graph.inputs[0]
    assert site.graph_to_parent_input_index(9) == site.parent_to_graph_output_index(9) == 9
    for method, argument, error in [
        (site.parent_input, 3, IndexError),
        (site.parent_output, 2, IndexError),
        (site.graph_to_parent, x, ValueError),
        (site.parent_to_graph, site.outputs[0], ValueError),
        (site.set_parent_input_modified, x, popart.popart_internal_exception),
        (site.set_parent_input_modified, site.outputs[0], popart.popart_internal_exception),
    ]:
        with pytest.raises(error):
            method(argument)
    site.set_parent_input_modified(y, infer_modified_regions=True)
    assert not site._op.modifiesIndex(2)
    site.set_parent_input_modified(y)
    assert site._op.modifiesIndex(2)


def test_only_marked_inputs_are_written_back(ir):
    by_value, by_ref = ir.create_graph(bump, INT), ir.create_graph(bump_by_ref, INT)

    def unmarked(x):
        ops.call(by_ref, x)

    def marked(x: popxl.TensorByRef):
        ops.call(by_ref, x)

    variables = [popxl.variable(0) for _ in range(5)]
    matrix = popxl.variable([[0, 0]])
    with popxl.in_sequence():
        ops.call(by_value, variables[0])
        ops.call_with_info(by_value, variables[1]).set_parent_input_modified(variables[1], True)
        (copy,) = ops.call(by_ref, variables[2])
        copy += 10
        ops.call(ir.create_graph(unmarked, INT), variables[3])
        ops.call(ir.create_graph(marked, INT), variables[4])
        ops.call(by_ref, ops.slice_(matrix, 1, axis=1).reshape_(()))
    _, session = run(ir)
    assert [session.get_tensor_data(v).tolist() for v in (*variables, matrix)] == [0, 1, 1, 0, 1, [[0, 1]]]


def test_a_graph_can_be_extended_after_it_is_called(ir):
    graph = ir.create_graph(lambda x: None, INT)
    site = ops.call_with_info(graph, 4)
    with graph:
        popxl.graph_output(graph.inputs[0] * 2)
    stream = store(site.outputs[0])
    assert run(ir)[0][stream] == 8


def test_a_graph_cannot_call_itself(ir):
    graph = ir.create_empty_graph()
    with graph:
        ops.call(graph)
    ops.call(graph)
    with pytest.raises(popart.popart_exception, match="calls itself"):
        popxl.Session(ir)
