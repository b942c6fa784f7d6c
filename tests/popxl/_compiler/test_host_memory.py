"""Remote buffers in pinned host memory. The CPU only labels its memories, so this checks the placing."""

import numpy as np
import pytest

import popxl
from popxl import ops
from tests.harness import store


def doubling_ir():
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        buffer = popxl.remote_buffer((2,), popxl.float32, 3)
        layers = [popxl.remote_variable(np.float32([n, 1]), buffer, n) for n in range(3)]

        def double(index):
            ops.remote_store(buffer, index, ops.remote_load(buffer, index) * 2)
            return index + 1

        first = popxl.constant(0)
        ops.repeat(ir.create_graph(double, first), 3, first)
        store(ops.remote_load(buffer, 0))
    return ir, layers


@pytest.mark.parametrize(
    ("choice", "memory"), [("host", "pinned_host"), ("device", "device"), ("", "device")]
)
def test_a_buffer_stays_in_its_memory(monkeypatch, choice, memory):
    monkeypatch.setenv("ABELE_REMOTE_BUFFERS", choice)
    ir, layers = doubling_ir()
    with popxl.Session(ir) as session:
        for _ in range(2):
            session.run()
            assert [array.sharding.memory_kind for array in session._state.updated] == [memory]
    assert [session.get_tensor_data(layer).tolist() for layer in layers] == [[0, 4], [4, 4], [8, 4]]


def test_an_unknown_memory(monkeypatch):
    monkeypatch.setenv("ABELE_REMOTE_BUFFERS", "disk")
    with pytest.raises(ValueError, match="'host' or 'device', not 'disk'"):
        popxl.Session(doubling_ir()[0])
