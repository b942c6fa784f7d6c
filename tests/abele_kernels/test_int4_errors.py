"""Operands that do not fit are refused, by the Python function and again by the native handler."""

import jax
import numpy as np
import pytest

from abele_kernels import _native, int4_matmul

GOOD = {
    "x": np.zeros((2, 32), np.float32),
    "codes": np.zeros((5, 2, 4), np.uint16),
    "scale": np.zeros((5, 2), np.float16),
    "bias": np.zeros((5, 2), np.float16),
}
BAD_TYPES = [
    {"x": np.float16},
    {"codes": np.int16},
    {"bias": np.float32},
    {"scale": np.int32, "bias": np.int32},
]
BAD_SHAPES = [
    {"x": (2, 31)},
    {"x": (2, 5)},
    {"x": (32,)},
    {"codes": (5, 8)},
    {"codes": (4, 2, 4)},
    {"scale": (5, 1)},
    {"bias": (5, 2, 1)},
    {"bias": (4, 2)},
]


def with_types(types):
    return [value.astype(types.get(name, value.dtype)) for name, value in GOOD.items()]


def with_shapes(shapes):
    return [np.zeros(shapes.get(name, value.shape), value.dtype) for name, value in GOOD.items()]


def call_handler(operands, shape=(2, 5), dtype=np.float32, kernel="portable"):
    call = jax.ffi.ffi_call(_native.INT4_MATMUL, jax.ShapeDtypeStruct(shape, dtype))
    with jax.default_device("cpu"):
        return np.asarray(call(*operands, transposed=True, int8_activations=False, kernel=kernel))


@pytest.mark.parametrize("types", BAD_TYPES, ids=str)
def test_wrong_types(types):
    with pytest.raises(TypeError, match=next(iter(types))):
        int4_matmul(*with_types(types), transposed=True)
    with pytest.raises(jax.errors.JaxRuntimeError, match="must be float32"):
        call_handler(with_types(types))


@pytest.mark.parametrize("shapes", BAD_SHAPES, ids=str)
def test_wrong_shapes(shapes):
    with pytest.raises(ValueError) as error:
        int4_matmul(*with_shapes(shapes), transposed=True)
    assert str(*shapes.values()) in str(error.value)
    with pytest.raises(jax.errors.JaxRuntimeError, match="shapes do not fit"):
        call_handler(with_shapes(shapes))


def test_handler_checks_its_result_and_batch_axes():
    operands = list(GOOD.values())
    assert call_handler(operands).tolist() == [[0] * 5] * 2
    with pytest.raises(jax.errors.JaxRuntimeError, match="must be float32"):
        call_handler(operands, dtype=np.float16)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"result \(2, 4\)"):
        call_handler(operands, shape=(2, 4))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"result \(3, 2, 5\)"):
        call_handler([np.stack([operand] * 2) for operand in operands], shape=(3, 2, 5))


def test_handler_refuses_a_program_compiled_for_another_processor():
    with pytest.raises(jax.errors.JaxRuntimeError, match="'altivec' kernel, which cannot run here"):
        call_handler(GOOD.values(), kernel="altivec")
