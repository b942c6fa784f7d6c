"""The record of one op's test case, and its comparison with an independent reference."""

import importlib
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from tests.harness import evaluate, gradients


@dataclass
class Case:
    """`build` on popxl tensors must equal `reference` on torch tensors, whose floats are float64.

    Each of `inputs` is an array, or a shape to fill with normal values. Float inputs are given in
    each of `dtypes`. `wrt` lists the inputs whose gradients are compared.
    """

    op: str
    build: Callable
    reference: Callable
    inputs: Sequence
    wrt: Sequence[int] = ()
    label: str = ""
    dtypes: Sequence[str] = ("float32", "float16")

    def __str__(self):
        return f"{self.op}-{self.label}" if self.label else self.op

    def arrays(self, dtype):
        rng = np.random.default_rng(zlib.crc32(str(self).encode()))
        arrays = [rng.standard_normal(x) if isinstance(x, tuple) else np.asarray(x) for x in self.inputs]
        return [a.astype(dtype) if a.dtype.kind == "f" else a for a in arrays]


def _case_modules():
    names = sorted(path.stem for path in (Path(__file__).parent / "cases").glob("*.py"))
    return [importlib.import_module(f"tests.popxl.ops.cases.{name}") for name in names]


def all_cases():
    """The `CASES` of every module in the `cases` folder."""
    return [case for module in _case_modules() for case in getattr(module, "CASES", [])]


def ops_tested_elsewhere():
    """`(test file, op)` pairs from the modules' `TESTED_IN`, which lists ops that fit no table, by file."""
    listings = [item for module in _case_modules() for item in getattr(module, "TESTED_IN", {}).items()]
    return [(path, op) for path, listed in listings for op in listed]


def positive(*shape):
    """An input with values between 0.5 and 2.5."""
    return np.random.default_rng(shape).uniform(0.5, 2.5, shape)


def integers(values, dtype="int32"):
    """An input that keeps its dtype, as indices do."""
    return np.array(values, dtype)


def overwritten(modifier):
    """A `build` that gives what a modifier returns, and then its target through the old handle."""
    return lambda target, *others: (modifier(target, *others), target)


def twice(reference):
    """The reference that goes with `overwritten`."""
    return lambda *inputs: (reference(*inputs),) * 2


def _as_torch(array):
    return torch.tensor(array.astype({"f": np.float64, "b": bool}.get(array.dtype.kind, np.int64)))


def _as_list(results):
    return list(results) if isinstance(results, list | tuple) else [results]


def _assert_close(actual, expected, dtype):
    for found, wanted in zip(actual, expected, strict=True):
        wanted = torch.as_tensor(wanted).detach().numpy()
        assert found.shape == wanted.shape
        if wanted.dtype.kind != "f":
            assert found.dtype.kind in ("b" if wanted.dtype.kind == "b" else "iu")
            np.testing.assert_array_equal(found, wanted)
        else:
            assert found.dtype.kind == "f"
            tolerance = 2e-3 if dtype == "float16" else 1e-5
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
            np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance * scale)


def assert_values_match(case, dtype):
    arrays = case.arrays(dtype)
    expected = _as_list(case.reference(*map(_as_torch, arrays)))
    _assert_close(_as_list(evaluate(case.build, *arrays)), expected, dtype)


def assert_gradients_match(case, dtype):
    """Compares the gradients that flow back from the leading float outputs."""
    arrays = case.arrays(dtype)
    inputs = [_as_torch(a).requires_grad_(index in case.wrt) for index, a in enumerate(arrays)]
    outputs = [y for y in _as_list(case.reference(*inputs)) if y.is_floating_point()]
    rng = np.random.default_rng(0)
    dys = [rng.standard_normal(tuple(y.shape)).astype(dtype) for y in outputs]
    expected = torch.autograd.grad(outputs, [inputs[i] for i in case.wrt], [*map(_as_torch, dys)])
    _assert_close(gradients(case.build, arrays, dys, case.wrt), expected, dtype)
