"""XLA's options follow from what a program holds."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from abele_kernels import backends
from abele_kernels.backends import Traits
from popxl import ops
from popxl._compiler.program import Program
from popxl._compiler.traits import traits_of, with_harmless_maxima
from tests.harness import load, store


def looped(x):
    return lax.fori_loop(0, 3, lambda _, y: y * y, x)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (jnp.sin, Traits()),
        (jax.jit(looped), Traits(has_control_flow=True)),
        (lambda x: lax.cond(x[0] > 0, jnp.sin, jax.nn.relu, x), Traits(True, has_float_extremum=True)),
        (lambda x: lax.platform_dependent(x, cpu=jnp.sin, default=looped), Traits()),
        (lambda x: lax.platform_dependent(x, cuda=jnp.sin, default=looped), Traits(has_control_flow=True)),
        (lambda x: lax.platform_dependent(x, cpu=jnp.max, default=jnp.sum), Traits(has_float_extremum=True)),
        (jax.jit(lax.optimization_barrier), Traits(has_barrier=True)),
        (lambda x: jnp.clip(x.astype(jnp.bfloat16), 0, 1), Traits(has_float_extremum=True)),
        (lambda x: x.astype(jnp.int32).max(), Traits()),
        (lambda x: with_harmless_maxima(jax.nn.softmax, x), Traits()),
        (jax.grad(lambda x: with_harmless_maxima(jax.nn.softmax, x)[0]), Traits()),
        (lambda x: with_harmless_maxima(jax.nn.relu, x) + jax.nn.relu(x), Traits(has_float_extremum=True)),
    ],
)
def test_traits(function, expected):
    assert traits_of(jax.make_jaxpr(function)(jnp.ones(4)).jaxpr, "cpu") == expected


@pytest.mark.parametrize("has_relu", [False, True])
def test_a_softmax_alone_keeps_the_fast_reductions(ir, has_relu):
    y = ops.softmax(load((4, 4))[1], 1)
    store(ops.softmax(ops.relu(y) if has_relu else y, 0))
    assert traits_of(Program(ir).trace().jaxpr.jaxpr, "cpu").has_float_extremum == has_relu


@pytest.mark.parametrize("backend", [backends.CPU, backends.GPU], ids=lambda backend: backend.platform)
def test_xla_knows_every_option(backend):
    # XLA refuses a name that it does not know, whatever device it compiles for.
    compiled = jax.jit(jnp.negative).lower(1.0).compile(backend.options(Traits(True, True, True)))
    assert compiled(1.0) == -1


def test_the_back_end_is_that_of_the_default_device(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert backends.current_backend().options(Traits())["xla_gpu_deterministic_ops"]
    with jax.default_device(jax.devices("cpu")[0]):
        assert backends.current_backend() is backends.CPU
