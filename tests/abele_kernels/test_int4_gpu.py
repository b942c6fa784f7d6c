"""The Pallas kernel: its values in interpret mode, its lowering for CUDA, and its trial. None needs a GPU."""

import concurrent.futures.thread
import functools
import sys

import jax
import numpy as np
import pytest
from jax import P

import abele_kernels
from abele_kernels import _int4_gpu, _int4_trial, int4_matmul, kernel_name
from tests.abele_kernels import int4_reference as reference
from tests.abele_kernels.int4_reference import assert_is_product, random_weights, random_x
from tests.pretend_gpu import cuda_text, one_gpu, pretend_gpu

TRITON_CALL = "xla.gpu.triton"
REAL_KERNEL = _int4_gpu.matmul

pytestmark = pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")


@pytest.fixture
def trial_passes(monkeypatch):
    monkeypatch.setattr(_int4_trial, "_try", lambda *_: REAL_KERNEL)


def interpreted(transposed):
    return jax.jit(functools.partial(_int4_gpu.matmul, transposed=transposed, interpret=True))


@pytest.mark.parametrize(
    ("rows", "shape"),
    [(1, (3, 1, 16)), (1, (331, 9, 64)), (5, (331, 7, 48)), (70, (67, 3, 256, np.float32))],
    ids=str,
)
def test_shapes_that_fit_no_tile(transposed, rows, shape):
    weights = random_weights(*shape)
    x = random_x(rows, weights, transposed)
    assert_is_product(interpreted(transposed)(x, *weights), x, weights, transposed)


@pytest.mark.parametrize("rows", [1, 3])
def test_infinities_and_nan_in_x(transposed, rows):
    weights, multiply = random_weights(70, 5, 32), interpreted(transposed)
    matrix = reference.decompress(*weights)
    for value in np.inf, np.nan:
        x = random_x(rows, weights, transposed)
        x[-1, -1] = value
        with np.errstate(invalid="ignore"):
            expected = (x[:, :, None] * (matrix.T if transposed else matrix)).sum(axis=1)
        np.testing.assert_allclose(multiply(x, *weights), expected, atol=1e-4, equal_nan=True)


def test_vmap_in_x64_mode(transposed):
    weights = random_weights(70, 5, 32)
    x = random_x(2, weights, transposed, batch=(3,))
    with jax.enable_x64():
        y = jax.vmap(interpreted(transposed), (0, None, None, None))(x, *weights)
    assert_is_product(y, x, weights, transposed)


@pytest.mark.parametrize("rows", [1, 5])
def test_lowers_to_triton_under_vmap_and_shard_map(monkeypatch, trial_passes, transposed, rows):
    weights = random_weights(70, 5, 32)
    x = random_x(rows, weights, transposed, batch=(2,))
    product = jax.shard_map(
        jax.vmap(lambda x, weights: int4_matmul(x, *weights, transposed=transposed), (0, None)),
        mesh=one_gpu(),
        in_specs=(P("replicas"), P()),
        out_specs=P("replicas"),
    )
    pretend_gpu(monkeypatch)
    with jax.enable_x64():
        assert TRITON_CALL in cuda_text(product, x, weights)


@pytest.mark.parametrize(
    ("compute_capability", "forced", "group_size", "name", "uses_triton"),
    [
        ("8.0", "", 16, "gpu", True),
        ("12.0", "", 24, "gpu", False),
        ("7.5", "", 16, "xla", False),
        ("9.0", "xla", 16, "xla", False),
    ],
)
def test_selection(monkeypatch, trial_passes, compute_capability, forced, group_size, name, uses_triton):
    pretend_gpu(monkeypatch, compute_capability)
    monkeypatch.setenv("ABELE_KERNEL", forced)
    assert kernel_name() == name
    assert kernel_name([group_size]) == ("gpu" if uses_triton else "xla")
    assert kernel_name([]) == "xla"
    weights = random_weights(9, 3, group_size)
    text = cuda_text(functools.partial(int4_matmul, transposed=True), random_x(1, weights, True), *weights)
    assert (TRITON_CALL in text) == uses_triton


def test_each_form_is_tried_once_and_outside_the_trace(monkeypatch):
    tried = []

    def kernel(x, *weights, transposed):
        if len(weights[0]) > 100:
            tried.append((len(x), transposed))
        return REAL_KERNEL(x, *weights, transposed=transposed, interpret=True)

    pretend_gpu(monkeypatch)
    monkeypatch.setattr(_int4_gpu, "matmul", kernel)
    weights = random_weights(9, 3, 16)
    for rows, transposed in (3, True), (9, True), (1, False), (3, True):
        product = jax.vmap(functools.partial(int4_matmul, transposed=transposed), (0, None, None, None))
        with jax.sharding.use_abstract_mesh(one_gpu()), jax.enable_x64():
            traced = jax.make_jaxpr(product)(random_x(rows, weights, transposed, batch=(2,)), *weights)
        assert "pallas_call" in str(traced)
    assert tried == [(15, True), (1, False)]


def spoiled(spoil):
    def kernel(x, *weights, transposed):
        matrix = abele_kernels.int4_decompress(*weights)
        return spoil(x @ (matrix.T if transposed else matrix))

    return kernel


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (spoiled(lambda y: y.at[-1, -1].add(0.01)), "relative error"),
        (spoiled(lambda y: y.at[0, 0].set(np.nan)), "error is nan"),
        (spoiled(lambda y: y[:, :1]), "it gave float32"),
        # A CPU cannot compile it.
        (REAL_KERNEL, "interpret mode"),
        (None, "ModuleNotFoundError"),
    ],
)
def test_a_bad_kernel_gives_way_to_plain_jax_with_one_message(monkeypatch, kernel, reason):
    pretend_gpu(monkeypatch)
    monkeypatch.setattr(_int4_gpu, "matmul", kernel)
    if kernel is None:
        monkeypatch.delattr(abele_kernels, "_int4_gpu")
        monkeypatch.setitem(sys.modules, _int4_gpu.__name__, None)
    weights = random_weights(9, 3, 16)
    x = random_x(1, weights, True)
    with pytest.warns(RuntimeWarning, match=f"failed its trial.*{reason}") as messages:
        text = cuda_text(functools.partial(int4_matmul, transposed=True), x, *weights)
        assert kernel_name() == "xla"
    assert sum(message.category is RuntimeWarning for message in messages) == 1
    assert "custom_call" not in text and "dot_general" in text


def test_the_trial_runs_after_the_main_thread_has_ended(monkeypatch, trial_passes):
    pretend_gpu(monkeypatch)
    monkeypatch.setattr(concurrent.futures.thread, "_shutdown", True)
    assert kernel_name() == "gpu"


def test_one_wrong_form_ends_the_use_of_those_that_passed(monkeypatch):
    pretend_gpu(monkeypatch)
    monkeypatch.setattr(_int4_gpu, "matmul", spoiled(lambda y: y if len(y) == 1 else -y))
    assert kernel_name() == "gpu"
    weights = random_weights(9, 3, 64)
    with pytest.warns(RuntimeWarning, match="failed its trial"):
        jax.eval_shape(functools.partial(int4_matmul, transposed=True), random_x(2, weights, True), *weights)
    assert kernel_name() == "xla"
