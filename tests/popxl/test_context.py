import inspect

import pytest

import popxl
from popxl import ops
from popxl.context import debug_context_frame_offset, get_current_context, op_debug_context
from popxl.errors import UndefinedValue
from popxl.extend import producer


@pytest.mark.parametrize("function", [popxl.gcg, popxl.gmg, popxl.gir, lambda: popxl.constant(1)])
def test_building_needs_a_graph(function):
    with pytest.raises(RuntimeError):
        function()


def test_the_innermost_graph_is_current(ir):
    with ir.create_empty_graph() as graph:
        assert (popxl.gcg(), popxl.gmg(), popxl.gir()) == (graph, ir.main_graph, ir)
        with ir.main_graph:
            assert popxl.gcg() is ir.main_graph


def test_settings_are_restored_after_an_exception():
    context = get_current_context()
    with (
        pytest.raises(KeyError),
        popxl.ipu(2) as ipu,
        popxl.io_tiles(),
        popxl.in_sequence() as mode,
        popxl.name_scope("a"),
        popxl.name_scope("b") as scopes,
        popxl.in_sequence("pass") as passed,
    ):
        assert (ipu, mode, scopes, passed) == (2, True, ["a", "b"], None)
        raise KeyError
    assert (context.ipu_id, context.io_tile_set, context.name_scopes, context.in_sequence) == (
        0,
        False,
        (),
        None,
    )


def test_contexts_are_reentrant_decorators(ir):
    @popxl.name_scope("level")
    def nest(depth):
        return nest(depth - 1) if depth else popxl.h2d_stream((), popxl.int32)

    assert [nest(1).tensor_id, nest(0).tensor_id] == ["level/level/h2d_stream", "level/h2d_stream"]


def test_bad_sequence_modes(ir):
    with pytest.raises(TypeError, match="`None` cannot be passed to"), popxl.in_sequence(None):
        pass
    with popxl.in_sequence("sometimes"), pytest.raises(ValueError):
        ops.init((), popxl.int32)


def test_placement_comes_from_producers_callers_and_consumers(ir):
    w = popxl.variable(1.0)
    with pytest.raises(UndefinedValue):
        _ = w.ipu
    graph = ir.create_graph(lambda x: None, w)
    with popxl.ipu(1), popxl.io_tiles():
        y = w + w
    ops.call(graph, y)
    assert {(t.ipu, t.tile_set) for t in (w, y, graph.inputs[0])} == {(1, "io")}
    with pytest.raises(ValueError, match="IPUs"):
        _ = y + ops.init((), popxl.float32)


def test_hooks_see_the_ops_of_their_own_graph(ir):
    seen = []
    main = ir.main_graph
    handle = main.register_op_created_hook(lambda op: seen.append((op.id, op.opType(), op.getGraph())))
    x = popxl.variable(1.0) + 1
    ir.create_graph(ops.relu, x)
    main.remove_op_created_hook(handle)
    ops.relu(x)
    assert seen == [(100, "Add", main._pb_graph)]
    with pytest.raises(ValueError):
        main.remove_op_created_hook(handle)


def test_debug_contexts_attribute_ops_to_the_caller(ir):
    def double(x, factor=2):
        return x * factor

    x = popxl.constant(1)
    for decorate in (op_debug_context, op_debug_context("name"), debug_context_frame_offset(1)):
        decorated = decorate(double)
        assert inspect.signature(decorated) == inspect.signature(double)
        assert producer(decorated(x)).source.function == "test_debug_contexts_attribute_ops_to_the_caller"
