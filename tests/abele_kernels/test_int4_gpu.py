"""The Pallas kernel: its values in interpret mode, and its lowering for CUDA. Neither needs a GPU."""

import dataclasses
import functools
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from abele_kernels import _int4_gpu, int4_matmul, kernel_name
from tests.abele_kernels import int4_reference as reference
from tests.abele_kernels.int4_reference import assert_is_product, random_weights, random_x

TRITON_CALL = "xla.gpu.triton"
GPU = {"device_kind": "NVIDIA H100", "num_cores": None, "platform": "gpu"}

pytestmark = pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")


def interpreted(transposed):
    return jax.jit(functools.partial(_int4_gpu.matmul, transposed=transposed, interpret=True))


def one_gpu():
    # Its fields differ between releases of JAX.
    device = AbstractDevice(*(GPU[field.name] for field in dataclasses.fields(AbstractDevice)))
    return AbstractMesh((1,), ("replicas",), (AxisType.Auto,), abstract_device=device)


def cuda_text(function, *operands):
    with jax.sharding.use_abstract_mesh(one_gpu()):
        return jax.jit(function).trace(*operands).lower(lowering_platforms=("cuda",)).as_text()


@pytest.fixture
def pretend_gpu(monkeypatch):
    def install(compute_capability="9.0"):
        device = SimpleNamespace(device_kind=GPU["device_kind"], compute_capability=compute_capability)
        monkeypatch.setattr(jax, "local_devices", lambda backend=None: [device])

    monkeypatch.delenv("ABELE_KERNEL", raising=False)
    jax.clear_caches()
    yield install
    jax.clear_caches()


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
def test_lowers_to_triton_under_vmap_and_shard_map(pretend_gpu, transposed, rows):
    weights = random_weights(70, 5, 32)
    x = random_x(rows, weights, transposed, batch=(2,))
    product = jax.shard_map(
        jax.vmap(lambda x, weights: int4_matmul(x, *weights, transposed=transposed), (0, None)),
        mesh=one_gpu(),
        in_specs=(P("replicas"), P()),
        out_specs=P("replicas"),
    )
    pretend_gpu()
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
def test_selection(pretend_gpu, monkeypatch, compute_capability, forced, group_size, name, uses_triton):
    pretend_gpu(compute_capability)
    monkeypatch.setenv("ABELE_KERNEL", forced)
    with jax.default_device("gpu"):
        assert kernel_name() == name
    weights = random_weights(9, 3, group_size)
    text = cuda_text(functools.partial(int4_matmul, transposed=True), random_x(1, weights, True), *weights)
    assert (TRITON_CALL in text) == uses_triton
