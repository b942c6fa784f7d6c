import random
import unittest
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from helpers import npu, run_python
from torch_npu.testing import common_utils, testcase


def outcome(passes):
    return nullcontext() if passes else pytest.raises(AssertionError)


def with_errors(count, size):
    return (np.arange(size) < count).astype(np.int8), np.zeros(size, np.int8)


@pytest.mark.parametrize(
    ("x", "y", "passes"),
    [
        (*with_errors(0, 2048), True),
        (*with_errors(1, 2048), False),
        (*with_errors(2, 25_000), True),
        (*with_errors(3, 25_000), False),
        (*(array.astype(bool) for array in with_errors(1, 25_000)), False),
        (np.int8([-128]), np.int8([0]), False),
        (np.float32([1e6]), np.float32([1e6 + 50]), True),
        (np.float32([1e-6]), np.float32([5e-5]), True),
        (np.float32([1]), np.float32([1.0009]), False),
        (np.float16([1]), np.float16([1.0009]), True),
        (np.float16([1]), np.float16([1.002]), False),
        (npu([0.1], torch.bfloat16), npu([0.1005], torch.bfloat16), True),
        (npu([1], torch.bfloat16), npu([1.01], torch.bfloat16), False),
        (np.float32([np.nan, np.inf]), npu([np.nan, np.inf]), True),
        (np.float32([np.nan, 0]), np.float32([0, np.nan]), False),
        (np.float32([np.inf]), np.float32([1]), False),
        (np.zeros(2), np.zeros((1, 2)), False),
        (np.zeros(2), np.zeros(2, np.float32), False),
        ([npu([1.0]), 2], (torch.ones(1), 2), True),
        ([npu([1.0]), 2], (torch.ones(1), 3), False),
        ([1, 2], [1], False),
    ],
)
def test_assert_rtol_equal(x, y, passes):
    with outcome(passes):
        testcase.TestCase().assertRtolEqual(x, y)


def test_the_options_of_the_comparisons():
    case = testcase.TestCase()
    case.assertRtolEqual(npu([0.1]), npu([0.1], torch.float16), auto_trans_dtype=True)
    case.assertRtolEqual(1.0, 1.05, prec=0.1)
    case.assertRtolEqual(np.float16(1), np.float16(1.05), prec16=0.1)
    case.assertEqual(npu([1.0]), npu([1.05]), 0.1)
    with pytest.raises(AssertionError, match=r"1 of 2 elements differ, first at \(1,\).*layer 3"):
        case.assertRtolEqual(npu([1, 2]), npu([1, 3]), message="layer 3")


@pytest.mark.parametrize(
    ("x", "y", "passes"),
    [
        (1.0, 1.000009, True),
        (1.0, 1.00002, False),
        (2**60, 2**60 + 1, False),
        (npu([3]), 3, True),
        (npu([1, 2]), torch.tensor([1.0, 2.0]), True),
        (npu([1, 1]), npu([1]), False),
        (npu([np.nan]), npu([0.0]), False),
        ({"a": [npu([1.0]), "b"]}, {"a": (torch.ones(1), "b")}, True),
        ({"a": [npu([1.0]), "b"]}, {"a": (torch.zeros(1), "b")}, False),
        ({"a": 1}, {"b": 1}, False),
        (torch.Size([2, 3]), (2, 3), True),
        (torch.int8, torch.int32, False),
    ],
)
def test_assert_equal(x, y, passes):
    with outcome(passes):
        testcase.TestCase().assertEqual(x, y)


@pytest.mark.parametrize(("variable", "seed"), [("", 666), ("12", 12)])
def test_set_up_seeds_torch_and_random_but_not_numpy(monkeypatch, variable, seed):
    monkeypatch.setenv("SEED", variable)
    np.random.seed(1)
    testcase.TestCase().setUp()
    assert torch.initial_seed() == seed
    assert random.random() == random.Random(seed).random()
    assert np.random.rand() == np.random.RandomState(1).rand()


@pytest.mark.parametrize(
    ("name", "family"),
    [("Ascend910B4", "Ascend910B"), ("Ascend910_9391", "Ascend910_93"), ("Ascend950PR", "Ascend950")],
)
def test_supported_devices_goes_by_the_chips_family(monkeypatch, name, family):
    matching, other = (common_utils.SupportedDevices([chip])(abs) for chip in (family, "Ascend310P"))
    monkeypatch.setattr(torch.npu, "get_device_name", lambda device: name)
    try:
        assert matching(-1) == 1
    except unittest.SkipTest as skip:
        pytest.fail(str(skip))
    with pytest.raises(unittest.SkipTest, match=family):
        other(-1)


def test_the_device_number_comes_from_the_environment(monkeypatch):
    monkeypatch.setenv("SET_NPU_DEVICE", "3")
    assert common_utils.get_npu_device() == "npu:3"
    with pytest.raises(RuntimeError, match="npu:3"):
        testcase.TestCase.setUpClass()


@pytest.mark.parametrize("layout", [-1, 2, 29])
def test_create_common_tensor(layout):
    np.random.seed(4)
    host, device = common_utils.create_common_tensor([np.float16, layout, (2, 3)], -5, 5)
    expected = np.random.RandomState(4).uniform(-5, 5, (2, 3)).astype(np.float16)
    np.testing.assert_array_equal(host.numpy(), expected, strict=True)
    host.zero_()
    assert (device.is_npu, device.tolist()) == (True, expected.tolist())


def test_a_suite_runs_as_a_script_without_being_skipped():
    program = """
import torch
from torch_npu.testing.common_utils import SupportedDevices
from torch_npu.testing.testcase import TestCase, run_tests

class Suite(TestCase):
    @SupportedDevices(["Ascend910B"])
    def test_device(self):
        print(torch.ones(1, device=self.npu_device).device)

run_tests()
"""
    assert run_python("-c", program) == "npu:0\n"
