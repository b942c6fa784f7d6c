import numpy as np
import pytest
import torch

import popxl
from popxl import ops
from popxl.errors import popart_exception
from popxl.ops import var_updates
from tests.harness import evaluate, load

SPECIAL = np.array([np.nan, np.inf, 2], np.float32)
ONES = np.ones(3, np.float32)


def test_the_number_zero_clears_or_skips_but_a_zero_tensor_multiplies():
    def build(special, ones):
        return [
            var_updates.accumulator_scale_(ops.identity(special), 0),
            var_updates.accumulator_scale_(ops.identity(special), popxl.constant(0.0)),
            var_updates.accumulate_(ops.identity(ones), special, 0),
            var_updates.accumulate_square_(ops.identity(ones), special, 0),
        ]

    np.testing.assert_array_equal(
        evaluate(build, SPECIAL, ONES), [[0, 0, 0], [np.nan, np.nan, 0], ONES, ONES]
    )


def test_integer_counters_stay_exact():
    counter = np.array([2**31 + 1, 2**32 - 1], np.uint32)
    assert evaluate(var_updates.accumulate_, counter, np.ones(2, np.uint32)).tolist() == [2**31 + 2, 0]


def test_float16_gradients_do_not_overflow_a_float32_accumulator():
    def build(t, x):
        return [
            var_updates.accumulate_square_(ops.identity(t), x),
            var_updates.accumulate_moving_average_square_(t, x, 0.5),
        ]

    found = evaluate(build, np.zeros(1, np.float32), np.array([1000], np.float16))
    np.testing.assert_array_equal(found, [[1e6], [5e5]])


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32"])
def test_sparse_indices_out_of_range_add_nothing(dtype):
    indices = np.int32([-1, 3, 1, 1, -3])
    found = evaluate(var_updates.sparse_accumulate_, np.ones(3, dtype), np.ones(5, dtype), indices)
    assert found.tolist() == [1, 3, 1]


def test_wide_sparse_indices_do_not_wrap_into_range():
    def build(t):
        indices = popxl.constant([2**32, 1 - 2**32, 2], popxl.int64)
        return var_updates.sparse_accumulate_(ops.identity(t), t, indices)

    assert evaluate(build, np.ones(3, np.float32)).tolist() == [1, 1, 2]


def test_repeated_sparse_indices_are_summed_before_float16_is_rounded():
    t, x = np.float16([0, 2048]), np.full(8, 0.5, np.float16)
    assert evaluate(var_updates.sparse_accumulate_, t, x, np.ones(8, np.uint32)).tolist() == [0, 2052]


def test_a_copy_may_overlap_its_target():
    def build(t):
        var_updates.copy_var_update_(ops.slice_(t, 1, 4), ops.slice_(t, 0, 3))
        return t

    assert evaluate(build, np.arange(4, dtype=np.int32)).tolist() == [0, 0, 1, 2]


def test_the_trust_ratio_is_one_if_a_norm_or_the_cap_is_zero():
    settings = [(9.0, 4.0, None), (0.0, 4.0, 5), (9.0, 0.0, 5), (9.0, 4.0, 0)]

    def build(t):
        return [
            var_updates.adam_var_update(ops.identity(t), t, popxl.constant(r1), popxl.constant(r2), None, cap)
            for r1, r2, cap in settings
        ]

    assert [y[0] for y in evaluate(build, ONES)] == [-0.5, 0, 0, 0]


@pytest.mark.parametrize(("first_order", "tolerance"), [("float32", 1e-5), ("float16", 1e-3)])
def test_adamw_follows_torch_over_several_runs(first_order, tolerance):
    rng = np.random.default_rng(0)
    start, grads = rng.standard_normal(8, np.float32), rng.standard_normal((4, 8), np.float32)
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        stream, g = load((8,))
        w, step = popxl.variable(start), popxl.variable(0.0)
        m, v = popxl.variable(np.zeros(8, first_order)), popxl.variable(np.zeros(8, np.float32))
        var_updates.accumulate_moving_average_(m, g, 0.9)
        var_updates.accumulate_moving_average_square_(v, g, 0.99)
        var_updates.accumulate_(w, var_updates.adam_updater(m, v, w, step, 0.1, 0.9, 0.99, 1e-6), -0.1)
    reference = torch.tensor(start)
    optimiser = torch.optim.AdamW([reference], 0.1, (0.9, 0.99), 1e-6, 0.1)
    with popxl.Session(ir) as session:
        for grad in grads:
            session.run({stream: grad})
            reference.grad = torch.tensor(grad)
            optimiser.step()
    np.testing.assert_allclose(session.get_tensor_data(w), reference.numpy(), atol=tolerance)
    assert session.get_tensor_data(step) == 4


def test_a_float16_first_moment_is_rounded_as_float16_arithmetic_would():
    g = np.random.default_rng(0).standard_normal(64, np.float32)

    def build(m, grad):
        var_updates.accumulate_moving_average_(m, grad, 0.9)
        v = popxl.constant(np.ones(64, np.float32))
        return m, var_updates.adam_updater(m, v, None, popxl.variable(0.0), 0, 0.9, 0, 0)

    m, corrected = evaluate(build, np.zeros(64, np.float16), g)
    np.testing.assert_array_equal(m, np.float16(0.1) * g.astype(np.float16), strict=True)
    np.testing.assert_array_equal(corrected, m / np.float16(0.1), strict=True)


def test_a_direction_is_like_the_weight_only_with_decay():
    with popxl.Ir().main_graph as graph:
        m, w = ops.init((3,), popxl.float16), ops.init((3,), popxl.float32, meta_shape=(2, 3))
        assert var_updates.adam_updater(m, w, w).spec == m.spec
        assert var_updates.adam_updater(m, w, w, weight_decay=0.0).spec == m.spec
        assert var_updates.adam_updater(m, w, w, weight_decay=0.1).spec == w.spec
        assert len(graph.tensors) == 5
        assert var_updates.adam_updater(m, w, w, weight_decay=popxl.constant(0.0)).spec == w.spec


def test_what_is_recorded():
    with popxl.Ir().main_graph as graph:
        t = popxl.variable(1)
        var_updates.accumulate_(t, t, 0.5)
        var_updates.accumulator_scale_(t, t)
        var_updates.sparse_accumulate_(t, t, t, axis=3, W=t)
        var_updates.accumulate_mean_(t, t, 2)
    accumulate, scale, sparse, _ = recorded = graph._pb_graph.getOps()
    assert [op.opType() for op in recorded] == [
        "Accumulate",
        "AccumulatorScale",
        "PopartSparseAccumulate",
        "Accumulate",
    ]
    assert (accumulate.getFactor().val(), scale.getFactor().val(), sparse.getAxis()) == (0.5, 0, 3)
    assert (len(graph.tensors), len(graph.constants)) == (6, 1)


@pytest.mark.parametrize(
    ("updater", "settings", "message"),
    [
        (var_updates.adam_updater, {"weight_decay": 0.1}, "Weight decay requires weight to not be None."),
        (var_updates.adamax_updater, {"weight_decay": 0.1}, "Weight decay requires weight to not be None."),
        (var_updates.lamb_updater, {"time_step": True, "beta1": 0.9}, "requires both beta1 and beta2 to not"),
        (var_updates.adamax_updater, {}, "AdaMax requires time_step to not be None."),
    ],
)
def test_incomplete_updaters_are_refused(updater, settings, message):
    with popxl.Ir().main_graph, pytest.raises(ValueError, match=message):
        t = popxl.variable(1.0)
        updater(t, t, **{key: t if value is True else value for key, value in settings.items()})


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda t: var_updates.accumulate_(t, popxl.constant(1.0)), "do not broadcast"),
        (lambda t: var_updates.accumulate_(t, t, t), "one element"),
        (lambda t: var_updates.copy_var_update_(t, ops.cast(t, popxl.int32)), "cannot be copied"),
        (lambda t: var_updates.sparse_accumulate_(t, t, popxl.constant([0, 1, 2]), 1), "out of range"),
    ],
)
def test_mismatched_operands_fail_to_compile(build, message):
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        build(popxl.variable(ONES))
    with pytest.raises(popart_exception, match=message):
        popxl.Session(ir)


def test_an_updater_with_a_time_step_counts_as_a_modifier():
    with popxl.Ir().main_graph as main, pytest.raises(popart_exception, match="modifying op"):
        t = popxl.variable(1.0)
        popxl.transforms.autodiff(
            main.ir.create_graph(lambda m, s: var_updates.adamax_updater(m, m, None, s), t, t)
        )
