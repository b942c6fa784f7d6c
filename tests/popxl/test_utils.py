import numpy as np
import pytest
import torch

import popxl
from popxl.utils import table_to_string, to_numpy


@pytest.mark.parametrize(
    ("data", "options", "expected"),
    [
        (1, {}, np.array(1, np.int32)),
        (1.0, {}, np.array(1, np.float32)),
        (True, {}, np.array(True)),
        (np.ones(2, np.uint64), {}, np.ones(2, np.uint32)),
        (1.0, {"downcast": False}, np.array(1.0)),
        ([1.9, -1.9], {"dtype": popxl.int64}, np.array([1, -1])),
        (torch.ones(2, 3, requires_grad=True).T, {}, np.ones((3, 2), np.float32)),
    ],
)
def test_conversion(data, options, expected):
    array = to_numpy(data, **options)
    np.testing.assert_array_equal(array, expected, strict=True)
    assert array.flags.c_contiguous


def test_float8_is_encoded_once():
    encoded = to_numpy([0.5, -1.5], popxl.float8_143, log2_scale=1)
    assert encoded.view(np.uint8).tolist() == [0x40, 0xCC]
    assert to_numpy(encoded, popxl.float8_143, log2_scale=3).tobytes() == encoded.tobytes()
    with pytest.raises(TypeError):
        to_numpy([1], popxl.float8_143)


@pytest.mark.parametrize("options", [{"log2_scale": 0}, {"nan_on_overflow": False}])
def test_float8_options_need_a_float8_dtype(options):
    with pytest.raises(RuntimeError):
        to_numpy(1.0, popxl.float32, **options)


def test_memory_is_shared_only_without_copy():
    source = torch.zeros(3)
    assert np.shares_memory(to_numpy(source, copy=False), source.numpy())
    assert not np.shares_memory(to_numpy(source), source.numpy())


def test_a_memmap_is_never_converted(tmp_path):
    mapped = np.memmap(tmp_path / "data", np.float32, "w+", shape=(2, 2))
    assert to_numpy(mapped, copy=False) is mapped
    prefix = "^When passing a memory-mapped NumPy array, "
    with pytest.raises(ValueError, match=prefix + "the `dtype` parameter"):
        to_numpy(mapped, popxl.float16)
    with pytest.raises(ValueError, match=prefix + "it must already be in C-ordered"):
        to_numpy(mapped.T)
    with pytest.raises(
        ValueError, match=prefix + "the dtype None is not supported, as it requires downcasting"
    ):
        to_numpy(mapped.view(np.int64), downcast=False)


def test_table():
    assert table_to_string([["a", "bb"], [100, 2]]) == "a   | bb\n---------\n100 | 2 \n"
    assert table_to_string([["a", "bb"]], ",") == "a,bb\n"
