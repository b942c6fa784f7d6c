"""The gradients of attention, against PyTorch's autograd in float64."""

import jax
import numpy as np
import pytest
import torch

from abele_kernels import attention_gradients


def operands(tokens, heads, key_heads, depth):
    rng = np.random.default_rng(tokens)
    return [rng.standard_normal((tokens, n, depth), np.float32) for n in (heads, key_heads, key_heads, heads)]


def expected(*arrays, scale=None, window=None, soft_cap=None, alibi_slopes=None):
    q, keys, values, dy = (torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in arrays)
    tokens, heads, depth = q.shape
    k, v = (t.repeat_interleave(heads // t.shape[1], 1) for t in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", q, k) * (scale or depth**-0.5)
    distance = torch.arange(tokens)[:, None] - torch.arange(tokens)
    if soft_cap:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    if alibi_slopes is not None:
        scores = scores - torch.tensor(alibi_slopes)[:, None, None] * distance
    weights = scores.masked_fill((distance < 0) | (distance >= (window or tokens)), -torch.inf).softmax(-1)
    return torch.autograd.grad(torch.einsum("hqk,khd->qhd", weights, v), (q, keys, values), dy)


def assert_matches(found, arrays, **options):
    for gradient, reference in zip(found, expected(*arrays, **options), strict=True):
        np.testing.assert_allclose(gradient, reference, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("shape", [(1, 1, 1, 16), (33, 6, 2, 64), (64, 2, 2, 256), (50, 2, 1, 24)], ids=str)
def test_any_shape(native_kernel, shape):
    arrays = operands(*shape)
    assert_matches(jax.jit(lambda *a: attention_gradients(*a))(*arrays), arrays)


def test_with_a_scale_a_window_a_soft_cap_and_alibi(kernel):
    options = {"scale": 0.3, "window": 21, "soft_cap": 2.0, "alibi_slopes": np.float32([0.5, 0.1, 0, 0.02])}
    arrays = operands(107, 4, 2, 48)
    assert_matches(jax.jit(lambda *a: attention_gradients(*a, **options))(*arrays), arrays, **options)


def test_members_of_a_batch_may_share_keys_and_values():
    q, keys, values, dy = operands(20, 2, 1, 16)
    found = jax.vmap(attention_gradients, (0, None, None, None))(np.stack([q, -q]), keys, values, dy)
    assert_matches([gradient[1] for gradient in found], [-q, keys, values, dy])


def test_operands_that_do_not_fit_are_named():
    q, keys, values, dy = operands(4, 3, 2, 16)
    with pytest.raises(ValueError, match=r"multiple of Hkv, but they are \(4, 3, 16\)"):
        attention_gradients(q, keys, values, dy)
    with pytest.raises(TypeError, match="float16"):
        attention_gradients(q.astype(np.float16), keys, values, dy)
