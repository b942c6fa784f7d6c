"""Writes through views, compared with the same writes through NumPy's."""

from itertools import product

import numpy as np
import pytest

import popxl
from popxl import ops
from tests.harness import evaluate, load, store


def random_view(rng, t, array):
    """One more view of `t`, and the same view of `array`."""
    kind = rng.integers(4)
    if kind == 0:
        order = rng.permutation(t.rank)
        return t.transpose_(order), array.transpose(order)
    if kind == 1:
        shape = (2, -1) if t.nelms % 2 == 0 else (1, -1, 1)
        return t.reshape_(shape), array.reshape(shape)
    axis = int(np.argmax(t.shape))
    if kind == 2:
        step = int(rng.choice([-2, -1, 2]))
        return ops.slice_(t, step=step, axis=axis), array.take(range(t.shape[axis])[::step], axis)
    swapped = [ops.slice_(t, start=1, axis=axis), ops.slice_(t.detach_(), stop=1, axis=axis)]
    return ops.concat_(swapped, axis), np.roll(array, -1, axis)


@pytest.mark.parametrize("seed", range(6))
def test_writes_through_chains_of_views_are_seen_by_every_handle(seed):
    rng = np.random.default_rng(seed)
    memory = np.arange(48, dtype=np.int32)
    # Each handle, with the places in `memory` that it shows.
    handles = []

    def build(root):
        handles.append((root, np.arange(48).reshape(root.shape)))
        for _ in range(6):
            handles.append(random_view(rng, *handles[-rng.integers(1, min(len(handles), 2) + 1)]))
        for index in rng.integers(len(handles), size=4):
            t, places = handles[index]
            change = rng.integers(100, size=t.shape)
            t += change
            memory[places] += change
        return [t for t, _ in handles]

    results = evaluate(build, memory.reshape(2, 4, 6).copy())
    for found, (_, places) in zip(results, handles, strict=True):
        np.testing.assert_array_equal(found, memory[places])


def test_a_write_to_a_view_reaches_the_variable_and_not_its_copies():
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        left, right = popxl.variable([1, 2, 3, 4]), popxl.variable([5, 6])
        copies = [left.reshape((2, 2)), left.T, left[:], ops.slice(left, 0), ops.concat([left])]
        joined = ops.concat_([left, right]).reshape_((3, 2))
        joined += 10
        streams = [store(t) for t in copies]
    with popxl.Session(ir, "ipu_model") as session:
        session.run()
        second = session.run()
    assert session.get_tensor_data(left).tolist() == [21, 22, 23, 24]
    assert session.get_tensor_data(right).tolist() == [25, 26]
    assert [second[stream].ravel().tolist() for stream in streams] == [[11, 12, 13, 14]] * 5


def test_slices_follow_python():
    x = np.arange(5, dtype=np.int32)
    keys = [slice(*triple) for triple in product([None, -9, -2, 3, 9], [None, -9, 1, 9], [None, 3, -1, -2])]
    joined = evaluate(lambda t: ops.concat(ops.slice(t, [k.start], [k.stop], [k.step]) for k in keys), x)
    np.testing.assert_array_equal(joined, np.concatenate([x[key] for key in keys]))


def update_a_row(buffer, index):
    row = ops.dynamic_slice(buffer, index, [0], [1], True)
    ops.dynamic_update_(buffer, index, row + 1, [0], [1], True)
    return row


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize(
    "access",
    [
        update_a_row,
        lambda buffer, index: update_a_row(buffer.reshape_((-1, 64)), index),
        lambda buffer, index: ops.add_(ops.slice_(buffer, 3, 7, 2), buffer[0]),
        lambda buffer, index: ops.relu_(ops.slice_(buffer, 3, 4)),
        ops.gather,
    ],
)
def test_touching_a_few_rows_needs_no_copy_of_the_buffer(access, replicas):
    data = np.zeros((512, 128), np.float16)
    ir = popxl.Ir(replicas)
    with ir.main_graph, popxl.in_sequence():
        store(access(popxl.variable(data), load((), popxl.int32)[1]))
    memory = popxl.Session(ir, "ipu_model")._executable.memory_analysis()
    assert (
        memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes < data.nbytes / 8
    )
