"""Making device data, and calling ops under the rules that they all share."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

import torch_npu
from reference import packed

PACKAGE = Path(torch_npu.__file__).parent
HALVES = st.sampled_from([torch.float16, torch.bfloat16])
FLOATS = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])
RNGS = st.integers(0, 2**32).map(np.random.default_rng)


def npu(values, dtype=None):
    return torch.as_tensor(values).to("npu", dtype)


def scattered(rng, tensor):
    """The same values, half of the time with gaps and an offset in memory."""
    if tensor.ndim == 0 or rng.random() < 0.5:
        return tensor
    return torch.stack([torch.zeros_like(tensor), tensor], dim=-1)[..., 1]


def activations(rng, shape, dtype, finite=False):
    """A mix of exact halves, which tie, ordinary values, and values that saturate."""
    kinds = [rng.integers(-17, 17, shape) / 2, rng.normal(0, 4, shape), rng.normal(0, 300, shape)]
    if not finite:
        kinds.append(rng.choice([np.nan, np.inf, -np.inf, 0.0, -0.0, 127.5, -128.5, 3e9, -3e9], shape))
    return scattered(rng, npu(np.choose(rng.integers(len(kinds), size=shape), kinds), dtype))


def factors(rng, shape, dtype):
    """A mix of values that keep ties, zero among them, and ones that make products round."""
    keeps_ties = rng.choice([1, 1, -1, 0.5, 2, 3, 0], shape)
    return scattered(rng, npu(np.where(rng.random(shape) < 0.6, keeps_ties, rng.normal(0, 2, shape)), dtype))


def group_ends(rng, groups, rows, dtype):
    """End rows, which repeat often enough to give leading, inner and trailing empty groups."""
    return scattered(rng, npu([*sorted(rng.integers(0, rows + 1, groups - 1).tolist()), rows], dtype))


def matmul_operand(codes, layout):
    if layout == "int8":
        return npu(codes, torch.int8)
    if layout == "int4":
        return npu(packed(codes))
    # Transposed before the move, whose strides have to survive it.
    return torch.from_numpy(packed(np.ascontiguousarray(codes.swapaxes(-1, -2)))).mT.npu()


def call(name, *args, **kwargs):
    """Call an op, and check that it leaves its inputs alone and returns new device tensors."""
    inputs = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
    before = [tensor.cpu() for tensor in inputs]
    result = getattr(torch_npu, name)(*args, **kwargs)
    for tensor, original in zip(inputs, before, strict=True):
        torch.testing.assert_close(tensor.cpu(), original, rtol=0, atol=0, equal_nan=True)
    for output in tree_leaves(result):
        assert output.is_npu
        assert not any(output.untyped_storage() is tensor.untyped_storage() for tensor in inputs)
    return result


def assert_same(tensor, expected):
    np.testing.assert_array_equal(tensor.cpu().numpy(), expected, strict=True)


def assert_same_halves(tensor, expected, dtype):
    assert tensor.dtype == dtype
    assert_same(tensor.float(), expected)


def run_python(*arguments, **environment):
    """The output of a fresh interpreter, which finds this `torch_npu` unless told otherwise."""
    environment = os.environ | {"PYTHONPATH": str(PACKAGE.parent)} | environment
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def normal(rng, *shape, dtype=torch.float32):
    return scattered(rng, npu(rng.normal(size=shape), dtype))


def assert_close(tensor, expected, dtype):
    """Equal to `expected` but for the one rounding to `dtype`."""
    assert tensor.dtype == dtype
    tolerance = max(torch.finfo(dtype).eps, 2e-5)
    found = tensor.detach().cpu().double().numpy()
    np.testing.assert_allclose(found, np.asarray(expected, np.float64), tolerance, 2e-5, strict=True)


def assert_rounds(codes, values, limits=(-128, 127)):
    """Each code is the nearest to its value, or as near in a tie that float32 cannot resolve."""
    assert (codes.dtype, codes.shape) == (torch.int8, values.shape)
    assert (np.abs(codes.cpu().numpy() - np.clip(values, *limits)) < 0.502).all()


def assert_dynamic(codes, scale, values):
    """`codes` and `scale` are the symmetric quantisation of each row of `values`."""
    expected = np.abs(values).max(axis=-1) / 127
    assert_close(scale, expected, torch.float32)
    assert_rounds(codes, values / np.where(expected, expected, 1)[..., None])
