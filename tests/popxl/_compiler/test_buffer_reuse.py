"""Programs in which XLA, left to itself, overwrites a buffer that it has yet to read."""

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl._compiler.compile import compile_afresh
from popxl._compiler.program import Program
from tests.harness import run, store


@pytest.mark.parametrize("shape", [(2, 4), (8,)])
def test_a_loop_reads_a_variable_before_a_later_update(ir, shape):
    data = np.arange(1, 9, dtype=np.int32).reshape(2, 4)
    v = popxl.variable(data)
    with popxl.in_sequence():
        w = v.reshape(shape)
        body = ir.create_graph(lambda total, w: total * 2 + w, w, w)
        total = store(*ops.repeat(body, 3, ops.init(shape, popxl.int32), w))
        v += v
    outputs, session = run(ir)
    np.testing.assert_array_equal(outputs[total], 7 * data.reshape(shape))
    np.testing.assert_array_equal(session.get_tensor_data(v), 2 * data)


def test_a_window_is_placed_by_an_element_that_it_overwrites(ir):
    v = popxl.variable(np.int32([[0, 1, 2, 3], [4, 5, 6, 7]]))
    with popxl.in_sequence():
        start = ops.abs(ops.slice(v, [0, 0], [1, 1]).reshape(()) % 2)
        row, shifted = ops.slice_(v.flatten_(), 0, 4), ops.slice_(v.flatten_(), 1, 4)
        ops.dynamic_update_(row, start, shifted, [0], [3], False)
        seen = store(ops.concat([v.flatten(), row, shifted]))
    assert run(ir)[0][seen].tolist() == [1, 2, 3, 3, 4, 5, 6, 7, 1, 2, 3, 3, 2, 3, 3]


def test_a_loop_that_loads_and_stores_does_not_copy_the_remote_buffer(ir):
    def step(total, offset):
        loaded = ops.remote_load(buffer, offset)
        ops.remote_store(buffer, offset + 1, total)
        return total + loaded, offset + 1

    buffer = popxl.remote_buffer((1024,), popxl.float32, entries=64)
    with popxl.in_sequence():
        start = popxl.variable(np.ones(1024, np.float32)), popxl.constant(0)
        store(ops.repeat(ir.create_graph(step, *start), 60, *start)[0])
    assert compile_afresh(Program(ir)).memory_analysis().temp_size_in_bytes < 32 * 1024 * 4
