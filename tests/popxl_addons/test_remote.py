import numpy as np
import pytest

import popxl
from popxl import ops
from popxl_addons import NamedTensors, NamedVariableFactories, VariableFactory, host_store, remote
from popxl_addons.named_replica_grouping import NamedReplicaGrouping
from popxl_addons.rts import all_gather_replica_sharded_graph
from tests.harness import evaluate, graph_count


def layout(buffer):
    return buffer.tensor_shape, buffer.meta_shape


def factories(**groups):
    return NamedVariableFactories.from_dict(
        {
            name: VariableFactory(lambda: np.zeros((2, 4)), popxl.float16, replica_grouping=g)
            for name, g in groups.items()
        }
    )


def test_a_buffer_is_sharded_over_its_group_by_default():
    ir = popxl.Ir(4)
    spec, pairs = popxl.TensorSpec((2, 6), popxl.float16), ir.replica_grouping(group_size=2)
    with ir.main_graph:
        buffer = remote.create_remote_buffer(spec, 3)
        assert (*layout(buffer), buffer.entries, buffer.tensor_dtype) == ((3,), (2, 6), 3, popxl.float16)
        assert layout(remote.create_remote_buffer(spec, replica_group=pairs)) == ((6,), (2, 6))
        assert layout(remote.create_remote_buffer(spec, shard_over=1)) == ((2, 6), ())
        assert layout(remote.create_remote_buffer(popxl.TensorSpec((6,), popxl.int32, (2, 6)))) == (
            (6,),
            (2, 6),
        )
        with pytest.raises(ValueError, match="6 elements .* 4 equal"):
            remote.create_remote_buffer(popxl.TensorSpec((6,), popxl.float32))


@pytest.mark.parametrize(
    ("choice", "shapes"),
    [(True, [(2,), (4,)]), (False, [(2, 4), (2, 4)]), (2, [(4,), (4,)]), ({"pair": 1}, [(2,), (2, 4)])],
)
def test_variable_buffers_follow_the_choice_of_shards(choice, shapes):
    ir = popxl.Ir(4)
    with ir.main_graph:
        buffers = remote.named_variable_buffers(factories(whole=None, pair=ir.replica_grouping(2)), 5, choice)
    assert isinstance(buffers, remote.NamedRemoteBuffers)
    assert [buffers.whole.tensor_shape, buffers.pair.tensor_shape] == shapes
    assert buffers.pair.entries == 5


@pytest.mark.parametrize("choice", [0, 8, 3, "all", None, 2.0])
def test_other_choices_of_shards_are_refused(choice):
    with popxl.Ir(4).main_graph, pytest.raises(ValueError, match="weight"):
        remote.named_variable_buffers(factories(weight=None), 1, choice)


def test_named_buffers_are_like_their_tensors():
    with popxl.Ir(2).main_graph:
        tensors = {"a.x": ops.init((2, 2), popxl.int32), "b": ops.init((2,), popxl.float16, meta_shape=(4,))}
        buffers = remote.named_buffers(NamedTensors.from_dict(tensors), 3)
    assert [layout(buffers.a.x), layout(buffers.b)] == [((2, 2), ()), ((2,), (4,))]
    assert (buffers.b.tensor_dtype, buffers.b.entries) == (popxl.float16, 3)


def test_graphs_and_inline_forms_reach_the_same_entries():
    def build(x, y, one):
        tensors = NamedTensors.from_dict({"2": x, "10.w": y})
        buffers = remote.named_buffers(tensors)
        store = remote.store_remote_graph(buffers, entries=3, use_io_tiles=True)
        load, names = remote.load_remote_graph(buffers, entries=2, use_io_tiles=True)
        assert names == ["10.w", "2"]
        assert store.graph.inputs[1:] == (store.args["10.w"], store.args[2])
        assert [buffer.entries for buffer in buffers.values_flat()] == [3, 3]
        assert graph_count() == 3

        store.bind(tensors).call(1)
        store.bind(tensors.map(lambda t: t * 2)).call(2)
        remote.store_remote(buffers, NamedTensors.from_dict({"2": -x, "spare": y}), one)
        inline = remote.load_remote(buffers, 2, use_io_tiles=True)
        return *load.call(one), inline["10.w"], inline[2] + x

    x, y = np.float32([1, 2]), np.int32([[3], [4], [5]])
    for result, expected in zip(
        evaluate(build, x, y, np.array(1, "int32")), [y, -x, 2 * y, 3 * x], strict=True
    ):
        np.testing.assert_array_equal(result, expected, strict=True)


def test_an_empty_tree_gives_graphs_that_do_nothing():
    def build(x):
        load, names = remote.load_remote_graph(remote.NamedRemoteBuffers())
        assert (names, load.call(0)) == ([], ())
        remote.store_remote_graph(remote.NamedRemoteBuffers()).call(0)
        return x

    assert evaluate(build, np.float32([1])) == 1


def test_sharded_variables_are_loaded_gathered_and_updated():
    data = np.arange(32, dtype="float32").reshape(2, 2, 2, 4)
    ir = popxl.Ir(4)
    with ir.main_graph, popxl.in_sequence():
        group = ir.replica_grouping(stride=2)
        facts = NamedVariableFactories(w=VariableFactory(data.reshape(4, 2, 4), replica_grouping=group))
        buffers = remote.named_variable_buffers(facts, 2)
        variables = [facts.init_remote(buffers, entry).w for entry in (0, 1)]
        load, names = remote.load_remote_graph(buffers)
        shards = NamedTensors.pack(names, load.call(1))
        assert shards.w.spec == popxl.TensorSpec((4,), popxl.float32, (2, 4))
        groups = NamedReplicaGrouping(w=group)
        gather, _ = all_gather_replica_sharded_graph(
            NamedTensors.pack(names, load.graph.outputs), True, groups
        )
        whole = host_store(*gather.bind(shards).call())
        remote.store_remote_graph(buffers).bind(shards.map(lambda t: -t)).call(1)
    with popxl.Session(ir, "ipu_model") as session:
        np.testing.assert_array_equal(session.run()[whole], data[1, [0, 1, 0, 1]])
    np.testing.assert_array_equal([session.get_tensor_data(v) for v in variables], [data[0], -data[1]])
