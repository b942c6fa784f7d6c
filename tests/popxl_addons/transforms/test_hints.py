import numpy as np

import popxl
import popxl_addons as addons
from popxl import ops
from popxl.extend import ops_of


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
