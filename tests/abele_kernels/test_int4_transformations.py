"""The product under JAX's transformations, on several devices and threads, and on other platforms."""

import functools
import itertools
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax import lax

from abele_kernels import int4_matmul
from tests.abele_kernels.int4_reference import Weights, assert_is_product, random_weights, random_x


def product(transposed):
    return functools.partial(int4_matmul, transposed=transposed)


def unbatched(operands, axes):
    """The operands with an axis dropped wherever `axes` says None."""
    return [operand if axis == 0 else operand[0] for operand, axis in zip(operands, axes, strict=True)]


def test_vmap_over_any_operands(transposed):
    weights = random_weights(9, 3, 16, batch=(3,))
    operands = (random_x(2, weights, transposed, batch=(3,)), *weights)
    for axes in itertools.product([0, None], repeat=4):
        if 0 in axes:
            x, *parts = unbatched(operands, axes)
            y = jax.vmap(product(transposed), axes)(x, *parts)
            assert_is_product(y, x, Weights(*parts), transposed)


@pytest.mark.parametrize("x_batch", [(2, 3), (2, 1), (1, 3)], ids=str)
@pytest.mark.parametrize("weight_batch", [(2, 3), (2, 1), (1, 3), (1, 1)], ids=str)
def test_nested_vmap(transposed, x_batch, weight_batch):
    weights = random_weights(9, 3, 16, batch=weight_batch)
    x = random_x(2, weights, transposed, batch=x_batch)
    function = product(transposed)
    for level in (1, 0):
        axes = [0 if operand.shape[level] > 1 else None for operand in (x, *weights)]
        function = jax.vmap(function, axes, axis_size=max(x_batch[level], weight_batch[level]))
    squeezed = [part.squeeze(tuple(a for a in (0, 1) if part.shape[a] == 1)) for part in (x, *weights)]
    assert_is_product(function(*squeezed), x, weights, transposed)


@pytest.mark.parametrize("size", [0, 5])
def test_vmap_over_layers_on_every_path(kernel, transposed, size):
    weights = random_weights(130, 17, 64, batch=(size,))
    x = random_x(1, weights, transposed, batch=(size,))
    assert_is_product(jax.vmap(product(transposed))(x, *weights), x, weights, transposed)


def test_scan_over_layers_in_x64_mode(kernel, transposed):
    weights = random_weights(1088, 17, 64, batch=(2,))
    x = random_x(1, weights, transposed)
    with jax.enable_x64():
        _, ys = lax.scan(lambda x, layer: (product(transposed)(x, *layer),) * 2, x, weights)
    for layer, (y, layer_input) in enumerate(zip(ys, [x, ys[0]], strict=True)):
        assert_is_product(y, np.asarray(layer_input), Weights(*(w[layer] for w in weights)), transposed)


def test_shared_weight_is_neither_decompressed_nor_copied(kernel, transposed):
    size = 8192
    x = jax.ShapeDtypeStruct((16, 1, size), np.float32)
    codes = jax.ShapeDtypeStruct((size, size // 64, 16), np.uint16)
    scale = jax.ShapeDtypeStruct((size, size // 64), np.float16)
    batched = jax.jit(jax.vmap(product(transposed), (0, None, None, None)))
    memory = batched.lower(x, codes, scale, scale).compile().memory_analysis()
    assert memory.temp_size_in_bytes < (size * size // 2 if kernel == "xla" else 2**20)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_native_code_is_called_on_the_cpu_only(native_kernel, platform):
    weights = random_weights(9, 3, 8)
    traced = jax.jit(product(True)).trace(random_x(1, weights, True), *weights)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("abele_int4_matmul" in text) == (platform == "cpu")
    assert ("dot_general" in text) == (platform != "cpu")


def test_results_do_not_depend_on_threads_or_devices():
    def digests(threads):
        # XLA sizes its pool once, from this variable and the number of devices.
        environment = {**os.environ, "PJRT_NPROC": str(threads), "JAX_PLATFORMS": "cpu"}
        command = [sys.executable, "-m", "tests.abele_kernels.threaded", str(min(threads, 4))]
        root = Path(__file__).parents[2]
        result = subprocess.run(
            command, env=environment, cwd=root, capture_output=True, text=True, timeout=600
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.splitlines()

    alone = digests(1)
    assert alone
    assert digests(7) == alone
