import pytest

import popxl
from popxl import ops
from popxl.transforms import io_tile_exchange, merge_exchange
from tests.harness import load, op_types, run, store


def test_mutually_unordered_transfers_are_merged(ir):
    with merge_exchange():
        (first, x), (second, y) = load(()), load(())
        sink = store(x - y)
    assert op_types(ir.main_graph) == ["Init", "Init", "MultiExchange", "Sub", "HostStore"]
    assert run(ir, {first: 5.0, second: 2.0})[0][sink] == 3


def test_transfers_in_sequence_stay_apart(ir):
    with popxl.in_sequence(), merge_exchange():
        store(popxl.constant(1)), store(popxl.constant(2))
    assert op_types(ir.main_graph) == ["HostStore"] * 2


def test_io_tile_exchange_unorders_and_places_transfers(ir):
    buffer = popxl.remote_buffer((), popxl.int32)

    @io_tile_exchange()
    def exchange():
        store(popxl.constant(1))
        return ops.remote_load(buffer, 0)

    with popxl.in_sequence():
        assert exchange().tile_set == exchange().tile_set == "io"
    assert op_types(ir.main_graph) == ["Init", "MultiExchange"] * 2


@pytest.mark.parametrize("use", [store, ops.relu])
def test_io_tile_exchange_verifies_that_one_op_remains(ir, use):
    with io_tile_exchange(verify_overlap=False):
        use(load(())[1])
    with pytest.raises(RuntimeError, match="More than one op"), io_tile_exchange():
        use(load(())[1])


def test_merging_needs_a_graph():
    with pytest.raises(RuntimeError), merge_exchange():
        pass
