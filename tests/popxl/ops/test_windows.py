"""Dynamic slices and updates that run past the end of an axis."""

import itertools

import numpy as np
import pytest

import popxl
from popxl import ops
from tests.harness import evaluate, gradients, load, run, store

TABLE = np.arange(40, dtype=np.float32).reshape(5, 2, 4)


def window_at(starts, axes, sizes):
    places = [np.arange(extent) for extent in TABLE.shape]
    for start, axis, size in zip(starts, axes, sizes, strict=True):
        places[axis] = (start + np.arange(size)) % TABLE.shape[axis]
    return np.ix_(*places)


@pytest.mark.parametrize(("axes", "sizes"), [([0], [3]), ([2], [4]), ([2, 0], [2, 4])])
def test_a_window_wraps_round_from_every_start(axes, sizes):
    starts = np.int32(list(itertools.product(range(7), repeat=len(axes))))
    update = -1 - TABLE[window_at(starts[0], axes, sizes)]

    def both(index):
        table = popxl.constant(TABLE)
        written = ops.dynamic_update(table, index, popxl.constant(update), axes, sizes, False)
        return ops.dynamic_slice(table, index, axes, sizes, False), written

    for start, read, written in zip(starts, *evaluate(both, starts, replicas=len(starts)), strict=True):
        window, expected = window_at(start, axes, sizes), TABLE.copy()
        expected[window] = update
        np.testing.assert_array_equal(read, TABLE[window])
        np.testing.assert_array_equal(written, expected)


def test_the_gradient_wraps_round_too():
    arrays, dy = [np.zeros(5, np.float32), np.int32([4])], np.float32([1, 2, 3])
    (dx,) = gradients(lambda x, at: ops.dynamic_slice(x, at, [0], [3], False), arrays, [dy], wrt=[0])
    assert dx.tolist() == [2, 3, 0, 0, 1]


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_an_update_of_a_large_variable_copies_nothing(ir, in_a_loop):
    def update(cache: popxl.TensorByRef, at):
        ops.dynamic_update_(cache, at, ops.dynamic_slice(cache, at + 1, [1], [4], False) + 1, [1], [4], False)

    cache = popxl.variable(np.zeros((4, 4096, 16), np.float32))
    with popxl.in_sequence():
        stream, at = load((), popxl.int32)
        if in_a_loop:
            ops.repeat(ir.create_graph(update, cache, at), 2, cache, at)
        else:
            update(cache, at)
        store(at)
    _, session = run(ir, {stream: 4094})
    assert session._state.temporary_bytes < cache.nelms // 4
    row = session.get_tensor_data(cache)[0, :, 0]
    assert row[[4093, 4094, 4095, 0, 1, 2]].tolist() == (
        [0, 2, 2, 2, 1, 0] if in_a_loop else [0, 1, 1, 1, 1, 0]
    )
