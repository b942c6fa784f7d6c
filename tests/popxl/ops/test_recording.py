"""What the element-wise, reducing and indexing ops leave in a graph."""

import pytest

import popxl
from popxl import ops
from tests.harness import op_types
from tests.popxl.ops.building import ints, ones

pytestmark = pytest.mark.usefixtures("in_main_graph")

# Each is given a float and an integer matrix. The op types, and how many tensors are added.
RECORDED = [
    (lambda t, i: ops.add_(t, t), "AddLhsInplace", 1),
    (lambda t, i: ops.scaled_add(t, t, 0.5, 2), "ScaledAdd", 1),
    (lambda t, i: ops.scaled_add_(t, t), "ScaledAddLhsInplace", 1),
    (lambda t, i: ops.pow(t, 2), "Pow", 2),
    (lambda t, i: ops.pow(i, i), "Pow", 1),
    (lambda t, i: ops.maximum(t, t, t), "Max", 1),
    (lambda t, i: ops.swish_(i), "SwishInplace", 1),
    (lambda t, i: ops.geluerf_(t), "GeluErfInplace", 1),
    (lambda t, i: ops.clip(t, 0, 1), "Clip", 1),
    (lambda t, i: ops.increment_mod_(i, 1, 3), "IncrementModInplace", 1),
    (lambda t, i: ops.log2(t), "Log Log Div", 4),
    (lambda t, i: ops.isfinite(t), "IsNaN IsInf Or Not Identity", 5),
    (lambda t, i: ops.logical_and(t, ops.equal(i, i)), "Equal Cast And", 3),
    (lambda t, i: ops.logical_not(i), "Cast Not", 2),
    (lambda t, i: ops.where(i, t, t), "Cast Where", 2),
    (lambda t, i: ops.logsumexp(t), "ReduceLogSumExp", 1),
    (lambda t, i: ops.median(t), "ReduceMedian", 2),
    (lambda t, i: ops.lamb_square(i), "LambSquare", 1),
    (lambda t, i: ops.cumsum(t), "CumSum", 2),
    (lambda t, i: ops.topk(t, 1, 0, True, False), "TopK", 2),
    (lambda t, i: ops.squeeze(t), "Reshape", 1),
    (lambda t, i: ops.flatten_(t), "ReshapeInplace", 1),
    (lambda t, i: ops.concat_([t]), "ConcatInplace", 1),
    (lambda t, i: ops.split(t, 2), "Split", 2),
    (lambda t, i: ops.subsample(t, 2), "Subsample", 1),
    (lambda t, i: ops.slice_(t, [], []), "SliceInplace", 1),
    (lambda t, i: ops.groupedgather(t, i, 1, 2), "Gather", 1),
    (lambda t, i: ops.tied_gather(t, i), "PopartTiedGather", 1),
    (lambda t, i: ops.scatter_reduce(t, i, "max", t), "ScatterReduce", 1),
    (lambda t, i: ops.dynamic_update_(t, i, t, [0], [1], True), "DynamicUpdateInplace", 1),
]


@pytest.mark.parametrize(("build", "types", "added"), RECORDED, ids=[row[1] for row in RECORDED])
def test_op_types_and_tensor_counts(build, types, added):
    build(ones(2, 2), ints(2, 2))
    assert op_types(popxl.gcg()) == types.split()
    assert len(popxl.gcg().tensors) == 2 + added


def test_a_slice_without_bounds_is_its_input():
    t = ones(2)
    assert ops.slice(t) is t
    assert ops.slice_(t, axis=0) is t


def test_the_callers_strides_are_left_alone():
    strides = [2]
    assert ops.subsample(ones(4, 3), strides).shape == (2, 3)
    assert strides == [2]


def test_result_types():
    half = ones(2, 2, dtype="float16")
    assert isinstance(ops.split(half, 2), list)
    assert ops.lamb_square(half).dtype is popxl.float32
    assert ops.histogram(half, [0], False).dtype is popxl.uint32
    assert ops.argmax(half).dtype is ops.topk(half, 1, 0, True, True)[1].dtype is popxl.int32
    for result in ops.pow(half, 2.0), ops.scaled_add(half, ones(2, 2), ones()), ops.log2(half):
        assert result.dtype is popxl.float16


def test_only_element_wise_arithmetic_keeps_the_meta_shape():
    shard, plain = ops.init((4,), popxl.float32, meta_shape=(2, 4)), ones(4)
    keeping = [ops.relu(shard), ops.clip(shard), plain * shard, ops.scaled_add(shard, plain), shard**2]
    dropping = [shard.flatten(), shard.T, shard[:], ops.concat([shard]), ops.sum(shard, [])]
    dropping += [ops.greater(shard, shard), ops.scaled_add(plain, shard)]
    assert {t.meta_shape for t in keeping} == {(2, 4)}
    assert {t.meta_shape for t in dropping} == {()}
