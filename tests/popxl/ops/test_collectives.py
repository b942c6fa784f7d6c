import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.errors import popart_exception
from popxl.ops import collectives
from popxl.ops.collectives.collectives import CollectiveOperator, to_collective_op
from tests.harness import evaluate, gradients, op_types

REDUCTIONS = {
    "add": np.sum,
    "mean": np.mean,
    "mul": np.prod,
    "min": np.min,
    "max": np.max,
    "square_add": lambda x, axis: np.sum(x * x, axis),
}
GROUPINGS = [(1, 1, 1), (4, 1, 1), (4, 1, 4), (12, 2, 3), (12, 3, 2), (12, 4, 3), (256, 1, 256), (256, 4, 8)]


def groups_of(replicas, stride, size):
    """For each replica, the members of its group, and its own place among them."""
    members = [
        [
            other
            for other in range(r % stride, replicas, stride)
            if other // (stride * size) == r // (stride * size)
        ]
        for r in range(replicas)
    ]
    return np.array(members), [group.index(r) for r, group in enumerate(members)]


def on_replicas(build, *arrays):
    """As `evaluate`, with an axis over the replicas even if there is only one."""
    if len(arrays[0]) > 1:
        return evaluate(build, *arrays, replicas=len(arrays[0]))
    return [y[None] for y in evaluate(build, *(a[0] for a in arrays))]


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def shards(x, size):
    return np.pad(x.ravel(), (0, -x.size % size)).reshape(size, -1)


@pytest.mark.parametrize(("replicas", "stride", "size"), GROUPINGS)
def test_each_collective_acts_within_its_group(replicas, stride, size):
    x = np.random.default_rng(0).integers(-99, 99, (replicas, 5, 7)).astype(np.float32)
    members, ranks = groups_of(replicas, stride, size)

    def build(t):
        group = popxl.gir().replica_grouping(stride, size)
        scattered = collectives.replicated_reduce_scatter(t, "add", group, True)
        sliced = collectives.replica_sharded_slice(t, group)
        assert scattered.meta_shape == sliced.meta_shape == (5, 7)
        overwritten = ops.identity(t)
        collectives.replicated_all_reduce_(overwritten, "max", group)
        return [
            collectives.replicated_all_reduce(t, group=group),
            overwritten,
            ops.flatten(scattered),
            collectives.replicated_all_gather(scattered, axis=1, group=group),
            ops.flatten(sliced),
            collectives.replicated_all_gather(ops.slice(t, 0, 1), group=group, output_shape="new_axis"),
        ]

    total = x[members].sum(1)
    expected = [
        total,
        x[members].max(1),
        [shards(value, size)[rank] for value, rank in zip(total, ranks, strict=True)],
        total,
        [shards(value, size)[rank] for value, rank in zip(x, ranks, strict=True)],
        x[members][:, :, :1],
    ]
    for found, wanted in zip(on_replicas(build, x), expected, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize(("dtype", "size"), [("float32", 3), ("float16", 3), ("int32", 3), ("float32", 1)])
def test_operators(dtype, size):
    x = np.random.default_rng(1).integers(-9, 9, (6, 4)).astype(dtype)
    members, ranks = groups_of(6, 2, size)

    def build(t):
        group = popxl.gir().replica_grouping(2, size)
        functions = (collectives.replicated_all_reduce, collectives.replicated_reduce_scatter)
        return [function(t, op, group) for op in REDUCTIONS for function in functions]

    results = iter(on_replicas(build, x))
    for reduce in REDUCTIONS.values():
        wanted = reduce(x[members].astype(np.float64), axis=1).astype(dtype)
        np.testing.assert_allclose(next(results), wanted, rtol=2e-7, strict=True)
        np.testing.assert_allclose(
            next(results), [shards(wanted[r], size)[ranks[r]] for r in range(6)], rtol=2e-7
        )


def test_logical_operators():
    x = np.array([[False, False, True, True], [False, True, False, True]])
    both, either = on_replicas(
        lambda t: [collectives.replicated_all_reduce(t, op) for op in ("and", "or")], x
    )
    assert both.tolist() == [[False, False, False, True]] * 2
    assert either.tolist() == [[False, True, True, True]] * 2


def test_a_float16_mean_does_not_overflow():
    x = np.full((4, 1), 60000, np.float16)
    np.testing.assert_array_equal(
        evaluate(lambda t: collectives.replicated_all_reduce(t, "mean"), x, replicas=4), x
    )


def test_a_value_that_is_the_same_everywhere_counts_once_for_each_replica():
    def build():
        t = popxl.constant([1.0, 2.0])
        return [collectives.replicated_all_reduce(t), collectives.replicated_all_gather(t)]

    total, joined = evaluate(build, replicas=3)
    assert total.tolist() == [[3, 6]] * 3
    assert joined.tolist() == [[1, 2] * 3] * 3


@pytest.mark.parametrize("axis", [0, 1, 2, -1])
def test_gathering_and_slicing_along_an_axis(axis):
    x = counting(2, 4, 2, 6)

    def gather(t):
        return collectives.replicated_all_gather(t, axis)

    def own_part(t):
        return collectives.replicated_slice(t, axis)

    def both(t):
        return gather(t), own_part(t)

    joined, part, stacked = on_replicas(
        lambda t: [*both(t), collectives.replicated_all_gather(t, axis, output_shape="new_axis")], x
    )
    parts = np.array([np.split(x[r], 2, axis)[r] for r in range(2)])
    np.testing.assert_array_equal(joined, [np.concatenate(x, axis)] * 2)
    np.testing.assert_array_equal(part, parts[:, :, 0] if axis == 1 else parts, strict=True)
    np.testing.assert_array_equal(stacked, [x, x])

    dys = [counting(*joined.shape), -3 * counting(*part.shape)]
    (dx,) = gradients(both, [x], dys, replicas=2)
    own = np.array([np.split(dys[0][r], 2, axis)[r] for r in range(2)])
    np.testing.assert_array_equal(dx, own + np.concatenate(dys[1].reshape(parts.shape), axis))


def test_scalars_are_gathered_into_a_vector():
    def build(t):
        return [collectives.replicated_all_gather(t, output_shape=mode) for mode in ("new_axis", "auto")]

    for gathered in on_replicas(build, counting(3)):
        assert gathered.tolist() == [[0, 1, 2]] * 3


def test_gradients_of_sharding_need_no_forward_value():
    def build(dshard, dwhole):
        ir = popxl.gir()
        slicing = ir.create_graph(collectives.replica_sharded_slice, dwhole)
        gathering = ir.create_graph(collectives.replicated_all_gather, slicing.outputs[0])
        shard = collectives.replicated_reduce_scatter(dwhole, "add", None, True)
        seed = shard - shard + dshard
        (dx,) = ops.call(popxl.transforms.autodiff(slicing).graph, seed)
        (own,) = ops.call(popxl.transforms.autodiff(gathering).graph, dwhole)
        assert own.meta_shape == ()
        return dx, own

    dx, own = on_replicas(build, counting(2, 5), counting(2, 3, 3))
    np.testing.assert_array_equal(dx, [counting(3, 3)] * 2)
    assert own.tolist() == [[0, 1, 2, 3, 4], [14, 15, 16, 17, 0]]


def test_shards_agree_with_those_of_a_sharded_variable():
    def build():
        _, shard = popxl.replica_sharded_variable(counting(5))
        difference = shard - collectives.replica_sharded_slice(popxl.constant(counting(5)))
        return ops.flatten(difference), collectives.replicated_all_gather(shard)

    difference, whole = evaluate(build, replicas=4)
    assert not difference.any()
    np.testing.assert_array_equal(whole, [counting(5)] * 4)


def test_replicas_advance_in_step_through_a_loop():
    def build(t):
        body = popxl.gir().create_graph(lambda x: x + collectives.replicated_all_reduce(x), t)
        return ops.repeat(body, 2, t)

    assert on_replicas(build, counting(3))[0].tolist() == [15, 16, 17]


def test_layer_norm_across_replicas_survives_a_large_mean():
    def build(t):
        centred = t - collectives.replicated_all_reduce(ops.mean(t), "mean")
        return centred / ops.sqrt(collectives.replicated_all_reduce(ops.mean(centred * centred), "mean"))

    y = evaluate(build, np.array([[29997, 29999], [30001, 30003]], np.float32), replicas=2)
    np.testing.assert_allclose(y.ravel(), [-1.3416, -0.4472, 0.4472, 1.3416], atol=1e-4)


def test_all_reduce_applies_its_operator_and_places_its_results():
    def build(a, b):
        results = collectives.all_reduce([a, ops.ipu_copy(b, 1)], op="mul")
        assert [t.ipu for t in results] == [0, 1]
        return results

    assert np.array(evaluate(build, counting(3), counting(3) + 2)).tolist() == [[0, 3, 8]] * 2


def test_all_reduce_gives_every_input_a_gradient_from_one_result():
    found = gradients(lambda *ts: collectives.all_reduce(ts, [0, 0]), [counting(2)] * 2, [counting(2) + 1])
    assert np.array(found).tolist() == [[1, 2]] * 2


def test_operator_names():
    assert to_collective_op("and") is CollectiveOperator.LogicalAnd
    assert to_collective_op("square_add") is CollectiveOperator.SquareAdd


@pytest.mark.parametrize(
    ("build", "types"),
    [
        (collectives.replicated_all_reduce, ["ReplicatedAllReduce"]),
        (collectives.replicated_all_reduce_, ["ReplicatedAllReduceInplace"]),
        (collectives.replica_sharded_slice, ["ReplicatedReduceScatter"]),
        (collectives.replicated_all_gather, ["Reshape", "ReplicatedAllGather", "Reshape"]),
        (
            lambda t: collectives.replicated_slice(t, 1),
            ["Transpose", "Reshape", "ReplicatedReduceScatter", "Reshape", "Transpose"],
        ),
    ],
)
def test_what_is_recorded(build, types):
    with popxl.Ir(2).main_graph as graph:
        build(popxl.variable(counting(4, 2)))
    assert op_types(graph) == types
    assert len(graph.tensors) == 1 + len(types)


def differentiate(function, t):
    popxl.transforms.autodiff(t.ir.create_graph(function, t))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda t: collectives.replicated_all_reduce(t, "local"), ValueError, "local"),
        (lambda t: collectives.replicated_reduce_scatter(t, "sum"), ValueError, "sum"),
        (lambda t: collectives.replicated_all_gather(t, output_shape="flat"), ValueError, "flat"),
        (lambda t: collectives.replicated_all_gather(t, t.ir.replica_grouping()), ValueError, "axis"),
        (lambda t: collectives.replicated_slice(t, 1), ValueError, "4 equal parts"),
        (lambda t: collectives.replicated_all_reduce(np.ones(2)), TypeError, "Tensor"),
        (
            lambda t: collectives.replicated_all_reduce(
                t, group=t.ir.replica_grouping_from_assignments([0, 1, 1, 0])
            ),
            NotImplementedError,
            "constant stride",
        ),
        (lambda t: collectives.all_reduce([t]), ValueError, "infer"),
        (lambda t: collectives.all_reduce([t, t], [0]), ValueError, "one ipu for each"),
        (lambda t: collectives.all_reduce([t, t.T], [0, 1]), popart_exception, "one shape"),
        (
            lambda t: differentiate(collectives.replicated_all_reduce, t),
            popart_exception,
            "No gradient reaches",
        ),
        (
            lambda t: differentiate(collectives.replicated_reduce_scatter, t),
            popart_exception,
            "has no gradient",
        ),
        (
            lambda t: differentiate(lambda x: collectives.all_reduce([x], [0], "max"), t),
            popart_exception,
            "has no gradient",
        ),
    ],
)
def test_errors(build, error, message):
    with popxl.Ir(4).main_graph, pytest.raises(error, match=message):
        build(popxl.variable(counting(4, 2)))
