import numpy as np
import pytest

import popart
import popxl
import popxl_addons as addons
from popxl import ops
from popxl_addons.ops import replicated_all_reduce_TP as tp
from popxl_addons.ops import replicated_strided_collectives as strided
from popxl_addons.patterns import apply_pre_alias_patterns
from tests.harness import evaluate, graph_count, store

REPLICAS = 8
X, DY = np.random.default_rng(0).integers(-9, 9, (2, REPLICAS, 2, 3)).astype("float32")
GROUPS = {
    None: [list(range(8))],
    (2, 2): [[0, 2], [1, 3], [4, 6], [5, 7]],
    (1, 4): [[0, 1, 2, 3], [4, 5, 6, 7]],
    (1, 1): [[r] for r in range(8)],
}
# Each function, its operator, and whether it reduces forward and backward.
VARIANTS = [
    (tp.replicated_all_reduce, "add", True, True),
    (tp.replicated_all_reduce_identical_inputs, "add", False, True),
    (tp.replicated_all_reduce_identical_grad_inputs, "add", True, False),
    *(
        (function, op, forward, backward)
        for op in ("add", "mean")
        for function, forward, backward in [
            (strided.replicated_all_reduce_strided, True, True),
            (strided.replicated_all_reduce_strided_identical_inputs, False, True),
            (strided.replicated_all_reduce_strided_identical_grad_inputs, True, False),
        ]
    ),
]


def grouping(key):
    return key and popxl.gir().replica_grouping(*key)


def peers(key, replica):
    return next(members for members in GROUPS[key] if replica in members)


def reduced(data, key, op):
    return np.stack(
        [{"add": np.sum, "mean": np.mean}[op](data[peers(key, r)], axis=0) for r in range(REPLICAS)]
    )


def forward_and_backward(function, x, dy, autodiff=addons.autodiff):
    graph = popxl.gir().create_graph(lambda t: function(t), x)
    backward = autodiff(graph).graph
    return *ops.call(graph, x), *ops.call(backward, dy)


@pytest.mark.parametrize("key", GROUPS)
def test_all_reduces_and_their_gradients(key):
    def build(x, dy):
        results = []
        for function, op, *_ in VARIANTS:
            results += forward_and_backward(lambda t, f=function, op=op: f(t, op, grouping(key)), x, dy)
        apply_pre_alias_patterns(popxl.gir())
        return results

    results = iter(evaluate(build, X, DY, replicas=REPLICAS))
    for _, op, forward, backward in VARIANTS:
        np.testing.assert_array_equal(next(results), reduced(X, key, op) if forward else X)
        np.testing.assert_array_equal(next(results), reduced(DY, key, op) if backward else DY)


@pytest.mark.parametrize("key", GROUPS)
def test_gather_and_scatter(key):
    def build(x):
        group = grouping(key)
        shard = strided.replicated_reduce_scatter_strided(x, "mean", group, True)
        chunk = strided.replicated_reduce_scatter_strided(x, "add", group)
        assert (shard.meta_shape, chunk.meta_shape) == ((2, 3), ())
        assert strided.replicated_all_reduce_strided(shard).spec == shard.spec
        return chunk, *(strided.replicated_all_gather_strided(t, group) for t in (x, shard))

    chunks, joined, regathered = evaluate(build, X, replicas=REPLICAS)
    np.testing.assert_array_equal(regathered, reduced(X, key, "mean"), strict=True)
    for r in range(REPLICAS):
        members = peers(key, r)
        padded = np.pad(X[members].sum(axis=0).ravel(), (0, -6 % len(members)))
        np.testing.assert_array_equal(
            chunks[r], np.split(padded, len(members))[members.index(r)], strict=True
        )
        np.testing.assert_array_equal(joined[r], X[members].ravel(), strict=True)


def test_a_float16_mean_does_not_overflow():
    x = np.full((2, 1), 60000, "float16")
    mean = evaluate(lambda t: strided.replicated_all_reduce_strided(t, "mean"), x, replicas=2)
    np.testing.assert_array_equal(mean, x, strict=True)


def test_the_all_reduce_graph_takes_named_inputs():
    def build(x, y):
        tensors = addons.NamedTensors.from_dict({"z": x, "a.b": y})
        graph, names = strided.replicated_all_reduce_strided_graph(tensors, "mean", grouping((2, 2)))
        assert names == ["a.b", "z"]
        assert graph_count() == 2
        return graph.bind(tensors).call()

    results = evaluate(build, X, DY, replicas=REPLICAS)
    np.testing.assert_array_equal(results, [reduced(a, (2, 2), "mean") for a in (DY, X)])


def program(function, autodiff):
    ir = popxl.Ir(2)
    with ir.main_graph:
        x = popxl.constant(1.0)
        for t in forward_and_backward(function, x, x, autodiff):
            store(t)
    return ir


@pytest.mark.parametrize(
    ("function", "autodiff"),
    [
        (tp.replicated_all_reduce_identical_inputs, addons.autodiff),
        (strided.replicated_all_reduce_strided_identical_inputs, addons.autodiff),
        (tp.replicated_all_reduce_identical_grad_inputs, popxl.transforms.autodiff),
    ],
)
def test_a_pass_through_must_be_resolved(function, autodiff):
    ir = program(function, autodiff)
    for level in ("no_patterns", "minimal"):
        apply_pre_alias_patterns(ir, level)
    with pytest.raises(popart.popart_exception, match="apply_pre_alias_patterns"):
        popxl.Session(ir, "ipu_model")
    apply_pre_alias_patterns(ir, "all")
    with popxl.Session(ir, "ipu_model") as session:
        assert sorted(a.tolist() for a in session.run().values()) == [[1, 1], [2, 2]]


def test_the_addons_autodiff_resolves_its_own_pass_throughs():
    ir = program(tp.replicated_all_reduce_identical_grad_inputs, addons.autodiff)
    with popxl.Session(ir, "ipu_model") as session:
        assert sorted(a.tolist() for a in session.run().values()) == [[1, 1], [2, 2]]


def test_a_resolved_pass_through_is_a_plain_identity():
    def resolve_then_differentiate(graph):
        apply_pre_alias_patterns(graph.ir)
        return popxl.transforms.autodiff(graph)

    ir = program(tp.replicated_all_reduce_identical_inputs, resolve_then_differentiate)
    with popxl.Session(ir, "ipu_model") as session:
        assert [a.tolist() for a in session.run().values()] == [[1, 1], [1, 1]]


def test_an_unknown_pattern_level_is_refused():
    with pytest.raises(KeyError, match="no_patterns"):
        apply_pre_alias_patterns(popxl.Ir(), "some")


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (tp.replicated_all_reduce, "mean"),
        (tp.replicated_all_reduce_identical_inputs, "max"),
        (strided.replicated_all_reduce_strided, "mul"),
        (strided.replicated_reduce_scatter_strided, "max"),
    ],
)
def test_other_operators_are_refused(function, op):
    with popxl.Ir(2).main_graph, pytest.raises(popart.popart_exception, match=op):
        function(popxl.constant(1.0), op)


def test_too_few_shards_are_refused():
    with popxl.Ir(4).main_graph, pytest.raises(popart.popart_exception, match="2 shards of 2"):
        strided.replicated_all_gather_strided(
            ops.init((2,), popxl.float32, meta_shape=(8,)), grouping((1, 2))
        )


def test_the_mean_of_equal_values_is_that_value():
    values = np.tile(np.arange(1, 200, dtype=np.float32), (7, 1))
    means = evaluate(lambda t: strided.replicated_all_reduce_strided(t, "mean"), values, replicas=7)
    np.testing.assert_array_equal(means, values)
