"""The products in plain JAX as a GPU gets them: their values on a CPU, and their lowering for CUDA."""

import dataclasses
import functools
import re

import jax
import ml_dtypes
import numpy as np
import pytest

from abele_kernels import backends, int8_matmul, packed_matmul, packed_shape, plain_jax, routed_matmul
from tests.abele_kernels.packed_reference import GRIDS, assert_close, random_matrix, random_x
from tests.pretend_gpu import cuda_text, pretend_gpu

Q4 = GRIDS["4"]
spec = jax.ShapeDtypeStruct


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    pretend_gpu(monkeypatch)
    monkeypatch.setenv("ABELE_KERNEL", "xla")


def products(text):
    """The operands of each product in a lowered program, such as "1x64xf32"."""
    return re.findall(r"dot_general.*: \(tensor<(\w+)>, tensor<(\w+)>\)", text)


def test_a_head_is_one_product():
    operands = spec((1, 576), np.float32), spec((49152, 576), np.int8), spec((49152, 18), np.float16)
    text = cuda_text(int8_matmul, *operands)
    assert "while" not in text and products(text) == [("1x576xf32", "576x49152xf32")]
    rounded = functools.partial(int8_matmul, int8_activations=True)
    assert products(cuda_text(rounded, *operands)) == [("1x576xbf16", "576x49152xbf16")]
    with plain_jax():
        assert "bf16" not in cuda_text(functools.partial(rounded), *operands)


def test_a_huge_head_is_decompressed_in_blocks_of_256_mb():
    shape = (262144, 4096)
    product = functools.partial(packed_matmul, grid=Q4, shape=shape, transposed=True)
    text = cuda_text(product, spec((1, 4096), np.float32), spec(packed_shape(Q4, *shape), np.uint8))
    assert set(products(text)) == {("1x4096xf32", "4096x16384xf32")}


def test_the_experts_of_a_token_are_one_product():
    shape = (32 * 1024, 1024)
    text = cuda_text(
        lambda x, data, experts: packed_matmul(
            x, data, Q4, shape, transposed=True, experts=experts, count=32
        ),
        *(spec((8, 1024), np.float32), spec(packed_shape(Q4, *shape), np.uint8), spec((8,), np.int32)),
    )
    assert "while" not in text and products(text) == [("8x1x1024xf32", "8x1024x1024xf32")]


@pytest.mark.parametrize(
    ("at_once", "transposed", "rounded"), [(2, True, False), (100, False, False), (3, True, True)]
)
def test_packed_experts_at_once(monkeypatch, at_once, transposed, rounded):
    style = dataclasses.replace(backends.GPU.products, block_weights=at_once * 20 * 64)
    monkeypatch.setitem(backends._BY_PLATFORM, "gpu", dataclasses.replace(backends.GPU, products=style))
    data, weights = random_matrix(Q4, 4 * 20, 64)
    experts = np.int32([3, 0, 3, -1, 3, 1, 3, 3, 4, 0, 2])
    x = random_x(len(experts), 64 if transposed else 20)
    options = {"transposed": transposed, "int8_activations": rounded, "experts": experts, "count": 4}
    y = np.asarray(packed_matmul(x, data, Q4, weights.shape, **options))
    assert not y[[3, 8]].any()
    for expert, own in enumerate(np.split(weights, 4)):
        rows = experts == expert
        assert_close(y[rows], x[rows], own.T if transposed else own, 0.01 if rounded else 1e-5)


def test_bfloat16_weights_stay_narrow_and_lose_nothing(transposed):
    weights = random_x(48, 48).astype(ml_dtypes.bfloat16)
    right, x = weights.astype(float).T if transposed else weights.astype(float), random_x(3, 48)
    x[2, 0] = np.inf
    product = functools.partial(routed_matmul, experts=None, count=1, transposed=transposed)
    assert products(cuda_text(product, x, weights.view(np.uint16))) == [("3x3x48xbf16", "48x48xbf16")]
    y = np.asarray(product(x, weights.view(np.uint16)))
    assert_close(y[:2], x[:2], right, 1e-6)
    np.testing.assert_array_equal(y[2], np.inf * right[0])
