import copy

import numpy as np
import pytest
import torch

import popxl
from popxl import dtypes


@pytest.mark.parametrize(
    ("name", "is_int", "is_float", "is_signed", "in_torch"),
    [
        ("bool", False, False, False, torch.bool),
        ("int8", True, False, True, torch.int8),
        ("uint8", True, False, False, torch.uint8),
        ("uint32", True, False, False, None),
        ("float16", False, True, True, torch.float16),
        ("float8_152", False, True, True, None),
        ("complex64", False, False, True, torch.complex64),
    ],
)
def test_properties(name, is_int, is_float, is_signed, in_torch):
    dtype = popxl.dtype.from_name(name)
    assert (dtype.is_int, dtype.is_floating_point, dtype.is_signed) == (is_int, is_float, is_signed)
    assert dtype.is_complex == name.startswith("complex")
    assert str(dtype) == f"popxl.dtypes.{name}"
    assert copy.deepcopy(dtype) is dtype is dtypes._NP_TO_POPXL[dtype.as_numpy()]
    if in_torch is None:
        with pytest.raises(TypeError):
            dtype.as_torch()
    else:
        assert dtype.as_torch() is in_torch
        assert dtypes._PT_TO_POPXL[in_torch] is dtype


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (bool, popxl.bool),
        (float, popxl.float32),
        (int, popxl.int64),
        ("float", popxl.double),
        ("float8_143", popxl.float8_143),
        (np.float16, popxl.half),
        (np.zeros(1, np.uint64), popxl.uint64),
        (torch.int16, popxl.int16),
        (torch.zeros(1), popxl.float),
    ],
)
def test_as_dtype(value, expected):
    assert popxl.dtype.as_dtype(value) is expected


def test_unknown_types_are_refused():
    with pytest.raises(ValueError, match="str"):
        popxl.dtype.as_dtype(str)
    with pytest.raises(ValueError, match="half"):
        popxl.dtype.from_name("half")
