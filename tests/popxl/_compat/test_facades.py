import numpy as np
import pytest

import popart
import popart._internal.ir as _ir
import popxl
from popxl import ops
from popxl.extend import Primitive, like_input
from popxl.ops.copies import IDENTITY
from tests.harness import load, op_types, store


def last_op():
    return popxl.gcg()._pb_graph.getOps()[-1]


@pytest.mark.parametrize(
    ("build", "op_type", "cls"),
    [
        (lambda x: x + x, "Add", _ir.op.AddOp),
        (lambda x: x - x, "Sub", _ir.op.SubtractOp),
        (lambda x: ops.add_(x, x), "AddLhsInplace", _ir.op.AddLhsInplaceOp),
        (ops.isnan, "IsNaN", _ir.op.IsNaN),
        (lambda x: ops.layer_norm(x, x[0], x[1]), "GroupNormalization", _ir.op.GroupNormOp),
        (store, "HostStore", _ir.op.exchange.HostStoreOp),
        (
            ops.collectives.replicated_all_reduce,
            "ReplicatedAllReduce",
            _ir.op.collectives.ReplicatedAllReduceOp,
        ),
    ],
)
def test_types_and_classes(ir, build, op_type, cls):
    build(ops.init((2, 2), popxl.float32))
    op = last_op()
    assert op.opType() == op_type
    assert isinstance(op, cls) and isinstance(op, _ir.Op) and not isinstance(op, _ir.op.MulOp)


def test_recorded_settings(ir):
    x = ops.init((1, 1, 2, 2), popxl.float16)
    ir._pb_ir.getSessionOptions().partialsTypeMatMuls = "half"
    _ = x @ x
    assert last_op().getPartialsType() is _ir.op.MatMulPartialsType.HALF

    ops.conv(x, x)
    options = last_op().getConvOptions()
    options.availableMemoryProportions = [0.5]
    assert last_op().getConvOptions().availableMemoryProportions == []
    last_op().setConvOptions(options)
    assert last_op().getConvOptions() == options

    for factor, reported in [(0.25, 0.25), (popxl.constant(3.0), 0.0)]:
        ops.var_updates.accumulator_scale_(x, factor)
        assert last_op().getFactor().val() == reported
    ops.var_updates.sparse_accumulate_(x, x, popxl.constant([0, 1]), axis=2, f=2.0)
    assert (last_op().getAxis(), last_op().getFactor().val(), last_op().isOptimizerOp()) == (2, 2.0, True)


def test_tensors(ir):
    x = ops.init((2, 3), popxl.int32)
    assert (x._pb_tensor.info.shape(), x._pb_tensor.info.data_type_lcase()) == ([2, 3], "int32")
    _ = x.T
    assert not x._pb_tensor.isAliased()
    _ = x.T_
    assert x._pb_tensor.isAliased()


def test_a_session_resolves_transposed_convolutions(ir):
    x = popxl.variable(np.ones((1, 1, 2, 2)))
    ops.conv_transpose(x, x)
    assert op_types(ir.main_graph) == ["ConvTranspose"]
    popxl.Session(ir)
    assert op_types(ir.main_graph) == ["ConvFlipWeights", "Conv"]


def test_only_default_patterns_resolve_ops(ir):
    Primitive("Placeholder", like_input, lambda x: x, resolves_to=IDENTITY)(popxl.constant(1))
    for level, expected in [("Minimal", "Placeholder"), ("Default", "Identity")]:
        ir._pb_ir.setPatterns(_ir.patterns.Patterns(_ir.patterns.PatternsLevel[level]))
        for graph in ir._pb_ir.getAllGraphs():
            ir._pb_ir.applyPreAliasPatterns(graph)
        assert op_types(ir.main_graph) == [expected]


def test_distributed_options_set_the_global_factor_and_streams_stay_local(ir):
    ir.replication_factor = 2
    options = ir._pb_ir.getSessionOptions()
    options.enableDistributedReplicatedGraphs, options.globalReplicationFactor = True, 8
    sink = store(popxl.variable([1, 2, 3]))
    assert (ir.replication_factor, options.replicatedGraphCount, options.enableReplicatedGraphs) == (
        8,
        2,
        True,
    )
    with popxl.Session(ir, "ipu_model") as session:
        assert session.create_host_outputs()[sink].shape == (2, 3)
        with pytest.raises(NotImplementedError, match="span processes"):
            session.run()


def test_the_low_level_runtime(ir):
    source, x = load((), popxl.int32)
    sink = store(x * popxl.variable(2, name="w"))
    anchors = {sink.tensor_id: popart.AnchorReturnType("All")}
    ir._pb_ir.setDataFlow(popart.DataFlow(batchesPerStep=2, anchorTensors=anchors))
    ir._pb_ir.updateVertices()
    with popart.DeviceManager().createCpuDevice() as device:
        session = popart.InferenceSession.fromIr(ir=ir._pb_ir, deviceInfo=device)
        session.prepareDevice()
        outputs = session.initAnchorArrays()
        session.writeWeights(popart.PyWeightsIO({"w": np.array(5, np.int32)}))
        session.weightsFromHost()
        session.run(popart.PyStepIO(inputs={source.tensor_id: np.array([3, 4])}, outputs=outputs))
    assert outputs[sink.tensor_id].tolist() == [15, 0]


def test_variable_settings_give_the_stride_and_the_size():
    settings = popxl.Ir(12).replica_grouping(stride=2, group_size=3)._to_variable_settings("one_per_group")
    assert (settings.isUsingCommGroup(), settings.getStride(), settings.getGroupSize()) == (False, 2, 3)
