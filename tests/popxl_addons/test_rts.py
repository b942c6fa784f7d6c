import numpy as np
import pytest

import popxl
from popxl import ops
from popxl_addons import NamedTensors, rts
from popxl_addons.named_replica_grouping import NamedReplicaGrouping
from tests.harness import evaluate, graph_count

X = np.random.default_rng(0).integers(-9, 9, (4, 2, 4)).astype("float32")


def test_only_whole_tensors_that_divide_get_a_sharded_spec():
    ir = popxl.Ir(4)
    with ir.main_graph:
        t, odd = ops.init((2, 4), popxl.float16), ops.init((6,), popxl.float16)
        shard = ops.init((4,), popxl.float16, meta_shape=(8,))
        everyone = ir.replica_grouping()
        assert rts.replica_sharded_spec(t, everyone) == popxl.TensorSpec((2,), popxl.float16, (2, 4))
        for unchanged, group in [(t, ir.replica_grouping(group_size=1)), (odd, everyone), (shard, everyone)]:
            assert rts.replica_sharded_spec(unchanged, group) == unchanged.spec
        assert rts.gather_replica_sharded_tensor(t) is t


def test_reducing_to_shards_and_gathering_them():
    def build(x):
        pairs = popxl.gir().replica_grouping(stride=2)
        shard = rts.reduce_replica_sharded_tensor(x)
        within_pairs = rts.reduce_replica_sharded_tensor(x, "mean", pairs)
        assert shard.meta_shape == within_pairs.meta_shape == (2, 4)
        return (
            shard.flatten(),
            rts.gather_replica_sharded_tensor(shard),
            rts.gather_replica_sharded_tensor(within_pairs, True, pairs),
        )

    shards, whole, means = evaluate(build, X, replicas=4)
    np.testing.assert_array_equal(shards, X.sum(axis=0).reshape(4, 2))
    np.testing.assert_array_equal(whole, [X.sum(axis=0)] * 4)
    np.testing.assert_array_equal(means, (X + X[[2, 3, 0, 1]]) / 2)


def test_the_reduce_graph_shards_each_tensor_over_its_own_group():
    def build(x):
        ir = popxl.gir()
        tensors = NamedTensors(pair=x, odd=x[0, :3], default=x, alone=x)
        groups = NamedReplicaGrouping(
            pair=ir.replica_grouping(group_size=2), alone=ir.replica_grouping(group_size=1)
        )
        graph, names = rts.reduce_replica_sharded_graph(tensors, "mean", shard_groups=groups)
        assert names == ["alone", "default", "odd", "pair"]
        assert [t.meta_shape for t in graph.graph.outputs] == [(), (2, 4), (), (2, 4)]
        assert graph_count(ir) == 2
        return [t.reshape(t.shape) for t in graph.bind(tensors).call()]

    mean = X.mean(axis=0)
    expected = [[mean] * 4, mean.reshape(4, 2), [mean[0, :3]] * 4, mean[[0, 1, 0, 1]]]
    for result, wanted in zip(evaluate(build, X, replicas=4), expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


def test_the_gather_graph_uses_the_constant_stride_part_of_a_grouping():
    def build(x):
        ir = popxl.gir()
        shard = ops.collectives.replica_sharded_slice(x, ir.replica_grouping(group_size=2))
        tensors = NamedTensors(whole=x, shard=shard)
        uneven = ir.replica_grouping_from_assignments([0, 0, 1, 1, 0, 0, 1, 1])
        graph, names = rts.all_gather_replica_sharded_graph(
            tensors, replica_groups=NamedReplicaGrouping(whole=None, shard=uneven)
        )
        assert (names, graph_count(ir)) == (["shard", "whole"], 2)
        return graph.bind(tensors).call()

    x = np.arange(16, dtype="int32").reshape(8, 2)
    gathered, whole = evaluate(build, x, replicas=8)
    np.testing.assert_array_equal(gathered, np.repeat([[0, 3], [4, 7], [8, 11], [12, 15]], 2, axis=0))
    np.testing.assert_array_equal(whole, x)


def test_groups_that_lack_a_name_are_refused():
    with popxl.Ir(2).main_graph, pytest.raises(KeyError, match="w"):
        tensors = NamedTensors(w=ops.init((2,), popxl.float32, meta_shape=(4,)))
        rts.all_gather_replica_sharded_graph(tensors, replica_groups=NamedReplicaGrouping())
