"""Host data keeps its value in a narrower type, or is refused."""

import re

import numpy as np
import pytest
import torch

import popxl
import popxl_addons as addons
from popxl.utils import to_numpy
from tests.harness import load, store

TOO_LARGE = [
    (np.int64(2**40 + 5), popxl.int32),
    (np.int64(-(2**31) - 1), popxl.int32),
    (np.uint64(2**32), popxl.uint32),
    (np.float64(-1e39), popxl.float32),
]


@pytest.mark.parametrize(("value", "dtype"), TOO_LARGE)
def test_every_way_in_names_the_value(ir, value, dtype):
    data = np.array([0, value], value.dtype)
    source, x = load((2,), dtype)
    sink, v = store(x), popxl.variable(0, dtype)
    with popxl.Session(ir) as session:
        for use in [
            lambda: session.run({source: data}),
            lambda: session.run({source: torch.from_numpy(data)}),
            lambda: session.write_variable_data(v, value.item()),
            lambda: popxl.variable(data),
            lambda: popxl.constant(data.tolist(), dtype),
            lambda: popxl.SharedStorage(data),
            lambda: x + value.item(),
            lambda: addons.VariableFactory(lambda: data, dtype).create_tensor(),
        ]:
            with pytest.raises(ValueError, match=re.escape(f"value {value} does not fit {dtype.name}")):
                use()
        assert session.run({source: np.array([0, 7], value.dtype)})[sink].tolist() == [0, 7]


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (200, popxl.int8),
        (-1, popxl.uint8),
        (2**31, popxl.int32),
        (2.0**31, popxl.int32),
        (np.nan, popxl.int32),
        (-np.inf, popxl.int32),
        (70000, popxl.float16),
        (np.float32(65520), popxl.float16),
    ],
)
def test_a_cast_that_would_change_a_value_is_refused(value, dtype):
    with pytest.raises(ValueError, match=re.escape(f"value {value} ")):
        to_numpy(np.array([1, value], np.asarray(value).dtype), dtype)


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([-(2**31), 2**31 - 1], None, [-(2**31), 2**31 - 1]),
        ([np.inf, -np.inf, np.nan, 1e-60], None, [np.inf, -np.inf, np.nan, 0]),
        ([65519.0], popxl.float16, [65504]),
        ([-0.9, 255.9], popxl.uint8, [0, 255]),
        ([-100, 2**32 - 1], popxl.uint32, [2**32 - 100, 2**32 - 1]),
        (np.uint16([0xFFFF]), popxl.int16, [-1]),
        (np.zeros(0, np.int64), None, []),
    ],
)
def test_what_fits_is_kept(values, dtype, expected):
    np.testing.assert_array_equal(to_numpy(values, dtype), expected)
