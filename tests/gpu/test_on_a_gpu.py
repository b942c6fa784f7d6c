"""What `make gpu-check` runs on JAX's default device. It needs no PyTorch and no network."""

import functools
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
from popxl.ops.scatter_reduce import Reduction

import abele
from abele_kernels import int4_matmul, kernel_name, packed_matmul, routed_matmul
from popxl import ops
from tests.abele_kernels import int4_reference
from tests.abele_kernels.packed_reference import GRIDS, assert_close, random_matrix, random_x
from tests.harness import evaluate

STORED = Path(__file__).parents[1] / "stored"
TOKENS = [5, 80, 200, 7, 31, 9]
# Tensor cores truncate their sums, so they are a little less exact than float32.
EXACT, ROUNDED = 5e-5, 0.05

pytestmark = pytest.mark.gpu
both_ways = pytest.mark.parametrize("transposed", [True, False])


@both_ways
@pytest.mark.parametrize(
    ("rows", "shape"), [(1, (1024, 32, 64)), (16, (1024, 16, 128)), (70, (331, 7, 48, np.float32))], ids=str
)
def test_int4_products(rows, shape, transposed):
    weights = int4_reference.random_weights(*shape)
    x, matrix = int4_reference.random_x(rows, weights, transposed), int4_reference.decompress(*weights)
    y = int4_matmul(x, *weights, transposed=transposed)
    assert_close(np.asarray(y), x, matrix.T if transposed else matrix, EXACT)


def test_the_pallas_kernel_passed_every_trial():
    assert kernel_name() == "gpu"


@pytest.mark.parametrize("name", ["4", "4-blocks", "6-blocks", "8-row", "4-zero-point", "narrow-table"])
@pytest.mark.parametrize(("transposed", "rounded"), [(True, True), (False, False)])
def test_packed_products(name, transposed, rounded):
    data, weights = random_matrix(GRIDS[name], 200, 512)
    right = weights.T if transposed else weights
    x = random_x(5, len(right))
    y = packed_matmul(x, data, GRIDS[name], weights.shape, transposed=transposed, int8_activations=rounded)
    assert_close(np.asarray(y), x, right, ROUNDED if rounded else EXACT)


@pytest.mark.parametrize("dtype", ["packed", "float16", "bfloat16"])
def test_experts(dtype):
    data, weights = random_matrix(GRIDS["4"], 4 * 48, 256)
    x, experts = random_x(9, 256), np.int32([3, 0, 3, -1, 3, 1, 3, 0, 2])
    if dtype == "packed":
        product = functools.partial(packed_matmul, x, data, GRIDS["4"], weights.shape)
    else:
        halves = weights.astype(dtype)
        weights = halves.astype(float)
        product = functools.partial(
            routed_matmul, x, halves.view(np.uint16) if dtype == "bfloat16" else halves
        )
    y = np.asarray(product(experts=experts, count=4, transposed=True))
    assert not y[3].any()
    for expert, own in enumerate(np.split(weights, 4)):
        assert_close(y[experts == expert], x[experts == expert], own.T, EXACT)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(np.float32, EXACT), (np.float16, 2e-3), (ml_dtypes.bfloat16, 0.02)]
)
def test_a_program_multiplies_to_the_accuracy_of_its_type(dtype, tolerance):
    x, right = random_x(64, 512).astype(dtype), random_x(512, 128).astype(dtype)
    assert_close(evaluate(ops.matmul, x, right).astype(float), x, right.astype(float), tolerance)


def test_a_scattered_sum_is_the_same_every_time():
    values, indices = random_x(1, 20000)[0], np.arange(20000, dtype=np.int32) % 3

    def summed(values, indices):
        return ops.scatter_reduce(values, indices, Reduction.Sum, axis=0, axis_size=3)

    first, second = (evaluate(summed, values, indices) for _ in range(2))
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, np.bincount(indices, values), atol=0.01)


@pytest.mark.parametrize(
    ("model", "options"),
    [("model-1", {}), ("run-1/model", {}), ("run-1/model", {"quantize": False, "dtype": "bfloat16"})],
    ids=["int4", "default", "bfloat16"],
)
def test_a_model_agrees_with_the_cpu(tmp_path, monkeypatch, model, options):
    monkeypatch.setenv("ABELE_CACHE_DIR", str(tmp_path))
    with jax.default_device(jax.devices("cpu")[0]):
        expected = abele.load(STORED / model, **options).logits(TOKENS)
    loaded = abele.load(STORED / model, **options)
    np.testing.assert_allclose(loaded.logits(TOKENS), expected, atol=1e-3 * expected.std())
    np.testing.assert_allclose(loaded.logits(TOKENS, cache=True), expected, atol=0.05 * expected.std())
    first, second = (loaded.generate("Hi", max_tokens=8, seed=1, temperature=1) for _ in range(2))
    assert first.token_ids == second.token_ids
    assert (first.kernel == "gpu") == (model == "model-1" and kernel_name() == "gpu")
