"""Products large enough for the native kernel, and the transposes that are deferred to reach it."""

import itertools

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl._compiler.program import Program
from tests.harness import evaluate, gradients, load, store

SHAPES = [
    ((40, 48), (48, 56)),
    ((3, 20, 48), (48, 56)),
    ((40, 48), (2, 48, 56)),
    ((2, 1, 40, 48), (3, 48, 56)),
    ((300,), (300, 260)),
    ((300,), (2, 300, 260)),
    ((2, 260, 300), (300,)),
]


def whole_numbers(*shapes, dtype=np.float32):
    """Small enough for their products to be exact in float16."""
    rng = np.random.default_rng(0)
    return [rng.integers(-2, 3, shape).astype(dtype) for shape in shapes]


def flipped(x):
    """For a tensor or an array."""
    rank = len(x.shape)
    return x.transpose((*range(rank - 2), rank - 1, rank - 2)) if rank > 1 else x


@pytest.fixture(params=["", "xla"], ids=["native", "plain"])
def any_kernel(request, monkeypatch):
    monkeypatch.setenv("ABELE_KERNEL", request.param)


@pytest.mark.parametrize(("dtype", "replicas"), [(np.float32, 1), (np.float16, 3), (np.int32, 1)])
def test_every_rank_with_either_side_transposed(any_kernel, dtype, replicas):
    lead = (replicas,) * (replicas > 1)
    for shapes in SHAPES:
        a, b = whole_numbers(*(lead + shape for shape in shapes), dtype=dtype)
        stored = [x if len(shape) == 1 else flipped(x) for x, shape in zip((a, b), shapes, strict=True)]
        found = evaluate(
            lambda a, b, at, bt: [a @ b, flipped(at) @ b, a @ flipped(bt), flipped(at) @ flipped(bt)],
            *(a, b, *stored),
            replicas=replicas,
        )
        expected = np.stack(list(map(np.matmul, a, b))) if lead else a @ b
        for result in found:
            np.testing.assert_array_equal(result, expected, strict=True)


def test_gradients_through_a_transposed_weight(any_kernel):
    x, w, dy = whole_numbers((2, 40, 48), (56, 48), (2, 40, 56), dtype=np.float16)
    dx, dw = gradients(lambda x, w: x @ w.T, [x, w], [dy])
    np.testing.assert_array_equal(dx, dy @ w)
    np.testing.assert_array_equal(dw, np.einsum("bro,bri->oi", dy, x))


def test_gradients_of_transposed_operands_with_batch_axes(any_kernel):
    a, b, dy = whole_numbers((2, 1, 48, 40), (3, 56, 48), (2, 3, 40, 56))
    da, db = gradients(lambda a, b: flipped(a) @ flipped(b), [a, b], [dy])
    np.testing.assert_array_equal(da[:, 0], np.einsum("xymn,ynk->xkm", dy, b))
    np.testing.assert_array_equal(db, np.einsum("xymn,xkm->ynk", dy, a[:, 0]))


def test_transposes_compose():
    (x,) = whole_numbers((2, 3, 4))
    pairs = list(itertools.product(itertools.permutations(range(3)), repeat=2))
    found = evaluate(lambda t: [t.transpose(first).transpose(second) for first, second in pairs], x)
    for (first, second), result in zip(pairs, found, strict=True):
        np.testing.assert_array_equal(result, x.transpose(first).transpose(second))


def test_a_transpose_keeps_its_value_when_its_source_is_overwritten():
    def build(x, w):
        copy, view = ops.transpose(w), ops.transpose_(w)
        ops.add_(w, popxl.constant(1.0))
        return x @ copy, x @ view

    x, w = whole_numbers((40, 48), (56, 48))
    np.testing.assert_array_equal(evaluate(build, x, w), [x @ w.T, x @ (w + 1).T])


def test_a_float16_weight_is_neither_widened_nor_transposed_on_its_way_through_a_call():
    weight = np.zeros((512, 512), np.float16)
    ir = popxl.Ir()
    with ir.main_graph:
        x, w = load((1, 512), popxl.float16)[1], popxl.variable(weight).T
        store(ops.call(ir.create_graph(lambda x, w: x @ w, x, w), x, w)[0])
    assert Program(ir).lower().compile().memory_analysis().temp_size_in_bytes < weight.nbytes / 8
