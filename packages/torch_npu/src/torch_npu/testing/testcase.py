"""A `unittest` base class for tests that run on the device."""

import os
import random
import unittest
from typing import Any

import torch

import torch_npu
from torch_npu.testing._compare import absolute_difference, relative_difference
from torch_npu.testing.common_utils import get_npu_device

__all__ = ["TestCase", "run_tests"]


def run_tests() -> None:
    """Run the tests of the main module, taking unittest's options from the command line."""
    unittest.main()


def _seed() -> None:
    seed = int(os.environ.get("SEED") or 666)
    torch.manual_seed(seed)
    random.seed(seed)


class TestCase(unittest.TestCase):
    """Selects the device, seeds each test, and compares tensors wherever they are."""

    npu_device: str
    precision = 1e-5

    @classmethod
    def setUpClass(cls) -> None:
        super().setUpClass()
        cls.npu_device = get_npu_device()
        torch_npu.npu.set_device(cls.npu_device)

    def run(self, result: unittest.TestResult | None = None) -> unittest.TestResult | None:
        # Here too, since a subclass may replace `setUp` without calling ours.
        _seed()
        return super().run(result)

    def setUp(self) -> None:
        super().setUp()
        _seed()

    def assertEqual(  # type: ignore[override]
        self, x: Any, y: Any, prec: float | str | None = None, message: str | None = None, *, msg: Any = None
    ) -> None:
        """Assert that numbers and tensors are within `prec` of each other, and all else is equal.

        Containers are compared item by item. A string in place of `prec` is the message, as in unittest.
        """
        if isinstance(prec, str):
            prec, message = None, prec
        self._fail_on(absolute_difference(x, y, self.precision if prec is None else prec), message or msg)

    def assertRtolEqual(
        self,
        x: Any,
        y: Any,
        prec: float = 1e-4,
        prec16: float = 1e-3,
        auto_trans_dtype: bool = False,
        message: str | None = None,
    ) -> None:
        """Assert that shapes, dtypes and NaNs agree, and that nearly all values are close.

        With tolerance p (`prec16` for float16, else `prec`), it fails if the share of absolute errors
        above p and the share of relative errors above p both exceed p. Booleans must all be equal, and
        bfloat16 values all within `prec16`. `auto_trans_dtype` first casts `x` to the dtype of `y`.
        """
        self._fail_on(relative_difference(x, y, prec, prec16, auto_trans_dtype), message)

    def _fail_on(self, difference: str | None, message: str | None) -> None:
        if difference is not None:
            self.fail(f"{difference} : {message}" if message else difference)
