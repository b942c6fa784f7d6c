import numpy as np
import pytest

import popxl
import popxl_addons as addons
from popxl import ops
from popxl.extend import ops_of
from popxl_addons.ops.replicated_strided_collectives import replicated_all_reduce_strided_graph


def products(x):
    for ipu in range(3):
        with popxl.ipu(ipu):
            image = popxl.constant(np.ones((1, 1, 2, 2)))
            image @ image
            ops.conv(image, image)


def program():
    ir = popxl.Ir()
    with ir.main_graph:
        x = popxl.constant(1)
        inner, uncalled = ir.create_graph(products, x), ir.create_graph(products, x)
        ops.repeat(ir.create_graph(lambda t: ops.call(inner, t), x), 2, x)
    return ir, inner, uncalled


def proportions(graph):
    matmuls = [op.hints["available_memory_proportion"] for op in ops_of(graph)[::2]]
    return matmuls, [op.getConvOptions().availableMemoryProportions for op in graph._pb_graph.getOps()[1::2]]


def test_memory_proportions_are_recorded_by_ipu():
    ir, inner, uncalled = program()
    addons.set_graph_available_memory_proportion_by_ipu(ir.main_graph, [0.1, 0.2])
    assert proportions(inner) == ([0.1, 0.2, 0.1], [[0.1], [0.2], [0.1]])
    assert proportions(uncalled) == ([None] * 3, [[]] * 3)
    addons.set_available_memory_proportion_by_ipu(ir, [0.3])
    assert proportions(inner) == proportions(uncalled) == ([0.3] * 3, [[0.3]] * 3)


def test_the_fully_connected_flag_is_recorded():
    ir, inner, _ = program()
    for change, flag in [(addons.enable_fc_pass, True), (addons.disable_fc_pass, False)]:
        change(ir)
        assert [op.useFullyConnectedPass() for op in inner._pb_graph.getOps()[::2]] == [flag] * 3


@pytest.mark.parametrize("wanted", [False, True])
def test_the_use_of_io_tiles_is_recorded_and_constrains_nothing(wanted):
    with popxl.Ir(2).main_graph:
        buffers = addons.remote.NamedRemoteBuffers(w=popxl.replica_sharded_buffer((4,), popxl.float32))
        shards = addons.remote.load_remote(buffers, use_io_tiles=wanted)
        shards.w + popxl.constant(1.0) * 2
        graphs = [
            addons.load_remote_graph(buffers, use_io_tiles=wanted)[0],
            addons.store_remote_graph(buffers, use_io_tiles=wanted),
            addons.rts.all_gather_replica_sharded_graph(shards, use_io_tiles=wanted)[0],
            addons.rts.reduce_replica_sharded_graph(shards, use_io_tiles=wanted)[0],
            replicated_all_reduce_strided_graph(shards, use_io_tiles=wanted)[0],
        ]
    for graph in graphs:
        assert {op.hints.get("use_io_tiles", False) for op in ops_of(graph.graph)} == {wanted}
