"""Each use of JAX's private API. A failure here means that JAX has changed under that function."""

import inspect
import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from popxl import _jax_internals

X = np.float32([1, 2])


def test_forget_traces():
    from jax._src.interpreters import pxla

    jax.jit(jnp.square).lower(X)
    assert pxla._dce_jaxpr.cache_info().currsize > 0
    _jax_internals.forget_traces()
    assert pxla._dce_jaxpr.cache_info().currsize == 0


def test_native_call():
    compiled = jax.jit(jnp.negative).lower(X).compile()
    compiled(X)
    call = _jax_internals.native_call(compiled)
    assert call is not None and not inspect.isfunction(call)
    assert call(X).tolist() == [-1, -2]


@pytest.mark.parametrize(
    ("function", "expected"),
    [(jnp.negative, True), (lambda x: jax.pure_callback(np.negative, x, x), False)],
)
def test_stands_alone(function, expected):
    assert _jax_internals.stands_alone(jax.jit(function).lower(X)) is expected


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (jnp.negative, False),
        (lambda x: jax.lax.while_loop(lambda y: y[0] < 9, lambda y: y * 2, x), True),
        (lambda x: jax.lax.cond(x[0] > 0, jnp.sort, lambda y: jnp.sort(y * y), x), True),
    ],
)
def test_has_control_flow(function, expected):
    assert _jax_internals.has_control_flow(jax.jit(function).lower(X).compile()) is expected


def test_serialize_and_deserialize():
    x = jax.device_put(X)
    payload = _jax_internals.serialize(jax.jit(jnp.negative).lower(x).compile())
    ((result,),) = _jax_internals.deserialize(payload, [x.device])([x])
    assert result.tolist() == [-1, -2]


def test_mover_to():
    device = jax.devices()[0]
    for array in (np.arange(3, dtype=np.int32)[::-1], np.uint32(7), jax.device_put(X)):
        moved = _jax_internals.mover_to(device)(array)
        assert (moved.device, moved.dtype, moved.tolist()) == (device, array.dtype, array.tolist())


def test_listen_for_collectives():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    code = (
        "import jax, popdist; jax.config.update('jax_enable_preemption_service', False);"
        f"jax.distributed.initialize({address!r}, 1, 0, coordinator_bind_address={address!r});"
        "popdist.listen_for_collectives('127.0.0.1'); assert jax.devices('cpu')"
    )
    subprocess.run(
        [sys.executable, "-c", code], check=True, env=os.environ | {"no_grpc_proxy": "127.0.0.1"}, timeout=120
    )
