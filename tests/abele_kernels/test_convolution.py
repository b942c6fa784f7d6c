import itertools
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from abele_kernels import (
    ConvGeometry,
    _native,
    available_kernels,
    conv_data_gradient,
    conv_weight_gradient,
    convolve,
)
from tests.abele_kernels.convolution_reference import LARGE_CASES, case, random_case

NATIVE_KERNELS = available_kernels()[:-1]
SMALL = case((2, 4, 6, 7), 6, 3, stride=(1, 2), before=1, groups=2)


def assert_same(found, expected):
    for name, actual, wanted in zip(["y", "dx", "dweight"], found, expected, strict=True):
        np.testing.assert_array_equal(np.asarray(actual), wanted, name, strict=True)


def assert_matches_torch(monkeypatch, case, dtype, kernels):
    operands = case.operands(dtype)

    def on_each_path(*operands):
        for kernel in kernels:
            monkeypatch.setenv("ABELE_KERNEL", kernel)
            yield case.compute(*operands)

    expected = case.in_torch(*operands)
    for found in jax.jit(lambda *operands: list(on_each_path(*operands)))(*operands):
        assert_same(found, expected)


@pytest.mark.parametrize("seed", range(90))
def test_any_geometry(monkeypatch, seed):
    # XLA's own convolution is slow to compile.
    kernels = available_kernels() if seed < 24 else NATIVE_KERNELS
    assert_matches_torch(monkeypatch, random_case(seed), [np.float32, np.float16][seed % 2], kernels)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("name", LARGE_CASES)
def test_work_that_is_cut_into_blocks(monkeypatch, name, dtype):
    assert_matches_torch(monkeypatch, LARGE_CASES[name], dtype, NATIVE_KERNELS)


WINOGRAD_CASES = {
    "odd image": case((3, 33, 13, 17), 101, 3, before=1),
    "many tiles": case((2, 32, 40, 250), 32, 3, before=(0, 2), after=(-1, 1)),
    "groups": case((5, 64, 6, 6), 70, 3, before=1, groups=2),
    "causal": case((2, 40, 1001), 50, 3, before=2, after=0),
    "flat": case((1, 32, 30, 21), 32, (1, 3), stride=(2, 1), before=1),
    "volume": case((1, 32, 9, 7, 8), 35, (2, 3, 3), stride=(2, 1, 1), dilation=(3, 1, 1), before=1),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("name", WINOGRAD_CASES)
def test_winograd_s_method_keeps_infinities_and_masks_exact(native_kernel, name, dtype):
    layer = WINOGRAD_CASES[name]
    x, weight, dy = layer.operands(dtype)
    compute = jax.jit(lambda x, weight: convolve(x, weight, layer.y[2:], layer.geometry))

    def check():
        np.testing.assert_array_equal(compute(x, weight), layer.in_torch(x, weight, dy)[0])

    weight[weight == 0] = 1
    check()
    x.flat[x.size // 3] = np.inf
    check()
    x[...], weight[...] = np.random.default_rng(0).standard_normal(x.shape), 0
    weight.reshape(len(weight), -1)[:, 1] = 1
    check()


@pytest.mark.parametrize("stride", [1, 2, 3])
def test_float16_is_rounded_once_to_nearest_even(native_kernel, stride):
    every = np.arange(2**16, dtype=np.uint16).view(np.float16)
    factors = np.float16([1, 1.5, 0.3, 2**-10, 1.001])
    with np.errstate(over="ignore", invalid="ignore"):
        expected = (factors.astype(np.float32)[:, None] * every).astype(np.float16)
    geometry, spatial = ConvGeometry((stride,), (1,), (0,)), (stride * len(every),)
    y = convolve(every.repeat(stride)[None, None], factors[:, None, None], every.shape, geometry)
    dx = conv_data_gradient(every[None, None], factors[None, :, None], spatial, geometry)
    np.testing.assert_array_equal(np.asarray(y)[0], expected)
    np.testing.assert_array_equal(np.asarray(dx)[0, :, ::stride], expected)


def test_nan_reaches_only_what_depends_on_it(native_kernel):
    layer = case((2, 3, 9, 9), 2, 3, before=1)
    x, weight, dy = operands = layer.operands()
    compute = jax.jit(lambda *operands: layer.compute(*operands))
    clean = layer.in_torch(*operands)
    jax.block_until_ready(compute(x * np.nan, weight * np.nan, dy * np.nan))
    assert_same(compute(*operands), clean)
    x[0, 1, 4, 4] = dy[1, 0, 4, 4] = np.nan
    assert_same(compute(*operands), layer.in_torch(*operands))


@pytest.mark.parametrize("axes", [(0, 0, 0), (0, None, 0), (None, 0, None)], ids=str)
def test_vmap_with_own_and_shared_operands(kernel, axes):
    stacked = SMALL.operands(batch=(3,))
    operands = [a[0] if axis is None else a for a, axis in zip(stacked, axes, strict=True)]
    members = [[a[0 if axis is None else i] for a, axis in zip(stacked, axes, strict=True)] for i in range(3)]
    expected = map(np.stack, zip(*itertools.starmap(SMALL.in_torch, members), strict=True))
    assert_same(jax.jit(jax.vmap(SMALL.compute, axes))(*operands), expected)


def test_a_shared_weight_is_not_copied(native_kernel):
    layer = case((1, 512, 7, 7), 512, 3, before=1)
    shapes = [(8, *layer.x), layer.weight, (8, *layer.y)]
    batched = jax.jit(jax.vmap(lambda *operands: layer.compute(*operands)[:2], (0, None, 0)))
    compiled = batched.lower(*(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**20


@pytest.mark.parametrize("dtype", [np.int32, np.float64])
def test_other_types(dtype):
    operands = SMALL.operands(dtype)
    with jax.enable_x64():
        assert_same(jax.jit(SMALL.compute)(*operands), SMALL.in_torch(*operands))


@pytest.mark.parametrize("layer", [case((0, 2, 5), 3, 2), case((2, 0, 5), 3, 2)], ids=["images", "channels"])
def test_empty_sums_are_zero(layer):
    expected = [np.zeros(shape, np.float32) for shape in (layer.y, layer.x, layer.weight)]
    assert_same(layer.compute(*layer.operands()), expected)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_native_code_is_called_on_the_cpu_only(platform):
    text = jax.jit(SMALL.compute).trace(*SMALL.operands()).lower(lowering_platforms=(platform,)).as_text()
    assert ("abele_convolution" in text) == (platform == "cpu")
    assert ("stablehlo.convolution" in text) == (platform != "cpu")


def test_results_do_not_depend_on_threads_or_devices():
    def digests(threads):
        environment = {**os.environ, "PJRT_NPROC": str(threads), "JAX_PLATFORMS": "cpu"}
        command = [sys.executable, "-m", "tests.abele_kernels.convolution_threaded", str(min(threads, 2))]
        return subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2]).split()

    alone = digests(1)
    assert len(alone) == 3 * len(LARGE_CASES)
    assert digests(7) == alone


def test_operands_that_do_not_fit_are_refused():
    x, weight, dy = SMALL.operands()
    with pytest.raises(TypeError, match="float32 and float16"):
        convolve(x, weight.astype(np.float16), (6, 4), SMALL.geometry)
    with pytest.raises(ValueError, match="positive"):
        convolve(x, weight, (6, 4), SMALL.geometry._replace(stride=(1, 0)))
    for function, first, second in [
        (convolve, x[:, :3], weight),
        (convolve, x, weight[:5]),
        (conv_data_gradient, dy[:, :4], weight),
        (conv_weight_gradient, x[:1], dy),
        (conv_weight_gradient, x[0], dy),
    ]:
        with pytest.raises(ValueError, match="x must be"):
            function(first, second, (3, 3), SMALL.geometry)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": np.zeros(SMALL.x, np.float16)}, "must be float32"),
        ({"x": np.zeros((3, 4, 6, 7), np.float32)}, "shapes do not fit"),
        ({"x": np.zeros((2, 4, 0, 7), np.float32)}, "shapes do not fit"),
        ({"x": np.zeros((4, 6, 7), np.float32)}, "shapes do not fit"),
        ({"weight": np.zeros((4, 2, 3, 3), np.float32)}, "shapes do not fit"),
        ({"groups": np.int64(1)}, "shapes do not fit"),
        ({"groups": np.int64(0)}, "positive"),
        ({"stride": np.int64([1, 0])}, "positive"),
        ({"dilation": np.int64([1])}, "each of"),
        ({"before": np.int64([0, 2**62])}, "at most"),
        ({"result": "bias"}, "x, weight or y"),
        ({"kernel": "abacus"}, "cannot run"),
    ],
)
def test_the_handler_checks_its_call(changes, message):
    x, weight, _ = SMALL.operands()
    call = {name: np.int64(value) for name, value in SMALL.geometry._asdict().items()}
    call |= {"x": x, "weight": weight, "kernel": "portable", "result": "y", **changes}
    handler = jax.ffi.ffi_call(_native.CONVOLUTION, jax.ShapeDtypeStruct(SMALL.y, np.float32))
    with jax.default_device("cpu"), pytest.raises(jax.errors.JaxRuntimeError, match=message):
        np.asarray(handler(call.pop("x"), call.pop("weight"), **call))
