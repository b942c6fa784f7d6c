"""Choosing a device, and making data for it."""

import functools
import os
import unittest
from collections.abc import Callable, Container, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch

import torch_npu

__all__ = ["SkipIfNotGteCANNVersion", "SupportedDevices", "create_common_tensor", "get_npu_device"]

_P = ParamSpec("_P")
_R = TypeVar("_R")

_NO_FORMAT = -1


def get_npu_device() -> str:
    """The device to test on: number 0, or the one in the environment variable `SET_NPU_DEVICE`."""
    return f"npu:{os.environ.get('SET_NPU_DEVICE') or 0}"


class SupportedDevices:
    """Decorates a test, to skip it on any chip family that is not in `names`."""

    def __init__(self, names: Container[str]) -> None:
        self.names = names

    def __call__(self, test: Callable[_P, _R]) -> Callable[_P, _R]:
        @functools.wraps(test)
        def run_if_supported(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            family = _chip_family(torch_npu.npu.get_device_name(0))
            if family not in self.names:
                raise unittest.SkipTest(f"The test is for {self.names}, and this device is {family}")
            return test(*args, **kwargs)

        return run_if_supported


class SkipIfNotGteCANNVersion:
    """Decorates a test, to skip it if the toolkit is older than `base_version`."""

    def __init__(self, base_version: str, module: str = "CANN") -> None:
        self.base_version, self.module = base_version, module

    def __call__(self, test: Callable[_P, _R]) -> Callable[_P, _R]:
        @functools.wraps(test)
        def run_if_recent(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            if not torch_npu.npu.utils._is_gte_cann_version(self.base_version, self.module):
                raise unittest.SkipTest(f"The test needs {self.module} {self.base_version} or later")
            return test(*args, **kwargs)

        return run_if_recent


def _chip_family(name: str) -> str:
    return name[: 12 if name.startswith("Ascend910_") else 9 if name.startswith("Ascend950") else 10]


def create_common_tensor(
    item: Sequence[Any], minValue: float, maxValue: float, device: torch.device | str | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Uniform random values as a host tensor and a device copy; `item` is (NumPy dtype, format, shape)."""
    dtype, layout, shape = item[:3]
    on_host = torch.from_numpy(np.asarray(np.random.uniform(minValue, maxValue, shape)).astype(dtype))
    on_device = on_host.to(get_npu_device() if device is None else device, copy=True)
    return on_host, on_device if layout == _NO_FORMAT else torch_npu.npu_format_cast(on_device, layout)
