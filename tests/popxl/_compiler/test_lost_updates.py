"""Lines that look like updates and update nothing get a warning, and sound programs get none."""

import linecache
import operator
import warnings

import pytest

import popxl
import popxl_addons as addons
from popxl import TensorByRef, ops
from popxl._compiler.lost_updates import warn_of_lost_updates
from tests.harness import run, store


def call(function, *tensors):
    return ops.call(popxl.gir().create_graph(function, *tensors), *tensors)


def repeat(function, *tensors):
    return ops.repeat(popxl.gir().create_graph(function, *tensors), 3, *tensors)


def subtract(w):
    w -= 0.25  # lost


def subtract_twice(w):
    w *= 2  # lost
    w -= 1


def subtract_by_reference(w: TensorByRef):
    w -= 0.25  # lost


def subtract_and_return(w):
    w -= 0.25  # lost
    return w


def add(w):
    w += 1  # lost


def add_and_return(w):
    w += 1  # lost
    return w


def add_by_reference(w: TensorByRef):
    w += 1


def add_beside_a_result(w):
    y = w * 2
    w += 1  # lost
    return y


def accumulate_into_a_view(w):
    ops.var_updates.accumulate_(w.flatten_(), w * 2)  # lost


def pass_on_a_copy(w):
    ops.call(popxl.gir().create_graph(add_by_reference, w), w)  # lost


def add_in_a_branch(w):
    graph = popxl.gir().create_graph(add, w)
    ops.conditional(popxl.constant(True), popxl.gir().create_empty_graph(), graph, else_inputs=[w])


def read_after_the_call(w):
    x = w * 2
    call(add_and_return, x)
    store(x)


def marked_at_one_site(w):
    graph = popxl.gir().create_graph(add, w)
    ops.call(graph, w)
    ops.call_with_info(graph, w).set_parent_input_modified(w)


def marked_in_a_loop(w):
    graph = popxl.gir().create_graph(add_and_return, w)
    ops.repeat_with_info(graph, 3, w).set_parent_input_modified(w)


def add_and_store(w):
    w += 1
    store(w)


def scale_and_print(w):
    w *= 2
    ops.print_tensor(w)


def recomputed(w):
    graph = addons.GraphWithNamedArgs(popxl.gir().create_graph(subtract_and_return, w))
    gradient = addons.recompute_graph(graph.autodiff())
    forward = graph.call_with_info(w)
    store(forward.outputs[0])
    store(*gradient.call(w, args=gradient.grad_graph_info.inputs_dict(forward)))


def warnings_of(ir, build):
    with popxl.in_sequence():
        build(popxl.variable([1.0, 2.0], name="w"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warn_of_lost_updates(ir.main_graph._reachable())
    return caught


@pytest.mark.parametrize(
    "build",
    [
        subtract,
        subtract_twice,
        lambda w: subtract(w.flatten_()),
        lambda w: call(subtract, w),
        lambda w: call(subtract_by_reference, w * 2),
        lambda w: call(subtract_and_return, w),
        lambda w: repeat(subtract_by_reference, w),
        lambda w: call(add, w),
        lambda w: call(add, w * 2),
        lambda w: call(add_and_return, w),
        lambda w: store(*call(add_beside_a_result, w)),
        lambda w: call(accumulate_into_a_view, w),
        lambda w: call(pass_on_a_copy, w),
        lambda w: repeat(add, w),
        add_in_a_branch,
        read_after_the_call,
    ],
)
def test_a_lost_update_is_named_by_its_line(ir, build):
    (warning,) = warnings_of(ir, build)
    assert linecache.getline(warning.filename, warning.lineno).endswith("# lost\n")
    assert f"test_lost_updates.py:{warning.lineno}" in str(warning.message)


@pytest.mark.parametrize("symbol", ["isub", "imul", "itruediv", "imod", "ipow", "imatmul"])
def test_every_operator_that_only_rebinds(ir, symbol):
    assert len(warnings_of(ir, lambda w: getattr(operator, symbol)(w, w))) == 1


@pytest.mark.parametrize(
    "build",
    [
        add,
        lambda w: subtract(w * 2),
        lambda w: w - 0.25,
        lambda w: store(subtract_and_return(w)),
        lambda w: ops.var_updates.copy_var_update_(w, subtract_and_return(w)),
        lambda w: ops.remote_store(popxl.remote_buffer(w.shape, w.dtype), 0, subtract_and_return(w)),
        scale_and_print,
        lambda w: call(add_by_reference, w),
        lambda w: repeat(add_by_reference, w),
        lambda w: store(*call(add_and_return, w)),
        lambda w: store(*repeat(add_and_return, w)),
        lambda w: store(*repeat(subtract_and_return, w)),
        lambda w: store(*call(add_beside_a_result, w * 2)),
        lambda w: call(add_and_store, w),
        lambda w: popxl.gir().create_graph(add, w),
        lambda w: call(add_and_return, w * 2),
        marked_at_one_site,
        marked_in_a_loop,
        recomputed,
    ],
)
def test_a_sound_program_gets_no_warning(ir, build):
    assert not warnings_of(ir, build)


def test_a_session_warns_and_keeps_the_values_of_popxl(ir):
    w = popxl.variable(1.0)
    with popxl.in_sequence():
        subtract(w)
        call(add, w)
    with pytest.warns(UserWarning) as caught:
        session = run(ir)[1]
    assert len(caught) == 2 and session.get_tensor_data(w) == 1
