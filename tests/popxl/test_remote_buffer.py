import numpy as np
import pytest

import popxl
from popxl import ops
from tests.harness import load, run, store


def test_attributes(ir):
    first, buffer = popxl.remote_buffer([2], popxl.int32), popxl.remote_buffer([2], popxl.int32)
    assert (first.remote_buffer_id, buffer.remote_buffer_id, first != buffer) == (1, 2, True)
    buffer.set_remote_buffer_info(popxl.float16, [3], 4)
    assert (buffer.tensor_dtype, buffer.tensor_shape, buffer.entries) == (popxl.float16, (3,), 4)
    with pytest.raises(AttributeError):
        buffer.tensor_shape = (1,)
    with pytest.raises(ValueError, match=r"^Entries must be a non-zero, positive integer"):
        buffer.entries = 0
    t = popxl.constant([1, 2, 3], name="c")
    for use in (ops.remote_store, ops.remote_load_):
        with pytest.raises(ValueError, match=r"^Tensor c does not match buffer\."):
            use(buffer, 0, t)


def test_entries_persist_between_runs_and_uploads(ir):
    buffer = popxl.remote_buffer((2,), popxl.int32)
    with popxl.in_sequence():
        v = popxl.remote_variable([1, 2], buffer, 2)
        source, offsets = load((2,), popxl.int32)
        target = ops.init((2,), popxl.int32)
        ops.remote_load_(buffer, offsets[0], target)
        ops.remote_store(buffer, offsets[1:], target * 10)
    buffer.entries = 3
    assert v.location_info.getRemoteBufferInfo() == (1, 2)
    with popxl.Session(ir) as session:
        session.run({source: [2, 0]})
        session.write_variable_data(v, np.array([7, 8], np.int32))
        assert session.get_tensor_data(v).tolist() == [7, 8]
        session.run({source: [0, 2]})
    assert session.get_tensor_data(v).tolist() == [100, 200]


def test_mismatched_data_transfers_its_leading_elements(ir):
    buffer = popxl.remote_buffer((3,), popxl.int32)
    v = popxl.remote_variable([[1, 2], [3, 4]], buffer)
    ops.remote_store(buffer, 0, -ops.remote_load(buffer, 0))
    assert run(ir)[1].get_tensor_data(v).tolist() == [[-1, -2], [-3, 4]]


def test_shards_repeat_within_a_group_and_behave_like_variables(ir):
    ir.replication_factor = 4
    with popxl.in_sequence():
        v, shard = popxl.replica_sharded_variable(
            [1, 2, 3, 4, 5], shard_over=2, retrieval_mode="all_replicas"
        )
        stream = store(shard.reshape((3,)))
        shard += 10
    assert (v.shape, shard.shape, shard.meta_shape, v.location_info.isSharded()) == ((5,), (3,), (5,), True)
    with popxl.Session(ir, "ipu_model") as session:
        assert session.run()[stream].tolist() == [[1, 2, 3], [4, 5, 0]] * 2
        session.run()
    assert session.get_tensor_data(v).tolist() == [[21, 22, 23, 24, 25]] * 4


@pytest.mark.parametrize("by_hand", [False, True])
def test_grouped_shards_agree_with_the_collectives(ir, by_hand):
    ir.replication_factor = 4
    grouping = ir.replica_grouping(stride=2)
    data = np.arange(18, dtype=np.float32).reshape(2, 3, 3)
    if by_hand:
        buffer = popxl.remote_buffer((5,), popxl.float32)
    else:
        buffer = popxl.replica_sharded_buffer(data.shape, popxl.float32, grouping)
    v = popxl.remote_replica_sharded_variable(data, buffer, replica_grouping=grouping)
    assert (buffer.tensor_shape, buffer.meta_shape) == ((5,), (3, 3))
    whole = ops.collectives.replicated_all_gather(ops.remote_load(buffer, 0), group=grouping)
    stream = store(whole)
    ops.remote_store(buffer, 0, ops.collectives.replica_sharded_slice(whole.T, grouping))
    outputs, session = run(ir)
    np.testing.assert_array_equal(outputs[stream], data[[0, 1, 0, 1]])
    np.testing.assert_array_equal(session.get_tensor_data(v), data.transpose(0, 2, 1))


def test_impossible_sharding(ir):
    with pytest.raises(ValueError, match="replication factor"):
        popxl.replica_sharded_variable([1, 2])
    ir.replication_factor = 4
    with pytest.raises(ValueError, match="must divide"):
        popxl.replica_sharded_buffer((8,), popxl.int32, shard_over=3)
    with pytest.raises(ValueError, match="shape"):
        popxl.remote_replica_sharded_variable([1, 2], popxl.replica_sharded_buffer((8,), popxl.int32))
