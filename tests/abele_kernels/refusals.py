"""Operands that do not fit are refused by the Python function, and again by the native handler."""

import jax
import numpy as np
import pytest


def assert_refused_twice(function, handler, good, name, bad):
    """`bad` replaces `good[name]`, from which it differs in type or else in shape."""
    operands = {**good, name: bad}.values()
    wrong_type = bad.dtype != good[name].dtype
    with pytest.raises(TypeError if wrong_type else ValueError) as error:
        function(*operands)
    assert str(bad.dtype if wrong_type else bad.shape) in str(error.value)
    message = "must be float32" if wrong_type else "shapes do not fit"
    with jax.default_device("cpu"), pytest.raises(jax.errors.JaxRuntimeError, match=message):
        np.asarray(handler(*operands, kernel="portable"))
