"""Random programs of views and in-place writes, against NumPy indexing into one flat memory."""

import numpy as np
import pytest

import popxl
from popxl import ops
from tests.harness import run, store


def add_by_ref(target: popxl.TensorByRef, amount):
    target += amount


def random_view(rng, handles):
    """A new view, with the addresses of its elements."""
    t, addresses = handles[rng.integers(len(handles))]
    match rng.integers(4):
        case 0:
            return t.T_, addresses.T
        case 1:
            shape = [(-1, 1), (1, -1), t.shape[::-1]][rng.integers(3)]
            return t.reshape_(shape), addresses.reshape(shape)
        case 2:
            start, step = int(rng.integers(len(t))), int(rng.choice([-2, -1, 1, 2]))
            return ops.slice_(t, start, None, step), addresses[start::step]
    for other, others in handles:
        if other.shape[1] == t.shape[1] and not np.isin(others, addresses).any():
            return ops.concat_([t, other]), np.concatenate([addresses, others])
    return t.detach_(), addresses


@pytest.mark.parametrize("seed", range(5))
def test_every_alias_sees_every_write(ir, seed):
    rng = np.random.default_rng(seed)
    memory = np.arange(24, dtype=np.int32)
    variables = [(popxl.variable(block), block.copy()) for block in memory.reshape(2, 4, 3)]
    handles, expected = list(variables), {}
    with popxl.in_sequence():
        for _ in range(12):
            handles.append(random_view(rng, handles))
            t, addresses = handles[rng.integers(len(handles))]
            amount = rng.integers(100, size=t.shape, dtype=np.int32)
            memory[addresses] += amount
            if rng.random() < 0.5:
                handles.append((ops.add_(t, popxl.constant(amount)), addresses))
            else:
                ops.call(ir.create_graph(add_by_ref, t, t), t, popxl.constant(amount))
            t, addresses = handles[rng.integers(len(handles))]
            expected[store(t)] = memory[addresses].tolist()
    outputs, session = run(ir)
    assert {stream: array.tolist() for stream, array in outputs.items()} == expected
    for variable, addresses in variables:
        np.testing.assert_array_equal(session.get_tensor_data(variable), memory[addresses])


@pytest.mark.parametrize(("start", "expected"), [(0, [11, 12, 3]), (1, [1, 12, 3]), (2, [1, 12, 13])])
def test_a_write_to_part_of_a_concatenation_of_overlapping_views_is_kept(ir, start, expected):
    v = popxl.variable([1, 2, 3])
    with popxl.in_sequence():
        joined = ops.concat_([ops.slice_(v, 0, 2), ops.slice_(v, 1, 3)])
        part = ops.slice_(joined, start, start + 1 + (start != 1))
        part += 10
        seen = store(joined)
    outputs, session = run(ir)
    assert session.get_tensor_data(v).tolist() == expected
    assert outputs[seen].tolist() == expected[:2] + expected[1:]
