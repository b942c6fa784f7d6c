"""Norms, activations and RoPE against NumPy, and every derivative against autograd on the host."""

import numpy as np
import pytest
import torch
from torch import bfloat16, float16, float32
from torch.nn import functional

import torch_npu
from helpers import assert_close, assert_dynamic, assert_rounds, assert_same, call, normal, npu
from reference import f64, narrowed, packed, sigmoid, swiglu

EVERY_FLOAT = pytest.mark.parametrize("dtype", [float32, float16, bfloat16], ids=str)


def norm(x, gamma, epsilon=1e-6):
    rstd = 1 / np.sqrt((x * x).mean(axis=tuple(range(-gamma.ndim, 0)), keepdims=True) + epsilon)
    return x * rstd * f64(gamma), rstd


def clipped(a, b, limit, alpha, bias):
    return np.minimum(a, limit) * sigmoid(alpha * np.minimum(a, limit)) * (np.clip(b, -limit, limit) + bias)


def rope(x, angles_cos, angles_sin, mode):
    """As a product of complex numbers, with one angle for each pair."""
    half = x.shape[-1] // 2
    real, imaginary = (
        (slice(half), slice(half, None)) if mode == "half" else (slice(0, None, 2), slice(1, None, 2))
    )
    turned, result = (x[..., real] + 1j * x[..., imaginary]) * (angles_cos + 1j * angles_sin), x.copy()
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    return result


@EVERY_FLOAT
@pytest.mark.parametrize(("shape", "axes"), [((8,), 1), ((2, 3, 8), 2), ((0, 8), 1)])
def test_rms_norms(rng, dtype, shape, axes):
    x1, x2, gamma = (normal(rng, *s, dtype=dtype) for s in (shape, shape, shape[-axes:]))
    for found, expected, kind in zip(
        call("npu_rms_norm", x1, gamma, 0.1), norm(f64(x1), gamma, 0.1), (dtype, float32), strict=True
    ):
        assert_close(found, expected, kind)
    y, rstd, x = call("npu_add_rms_norm", x1, x2, gamma)
    assert_close(x, f64(x1) + f64(x2), dtype)
    assert_close(y, norm(f64(x), gamma)[0], dtype)
    assert_close(rstd, norm(f64(x), gamma)[1], float32)


def test_quantising_norms_do_not_round_the_sum(rng):
    x1, x2 = (normal(rng, 5, 16, dtype=bfloat16) for _ in range(2))
    gamma, beta, first, second = (normal(rng, 16, dtype=bfloat16) for _ in range(4))
    y = norm(f64(x1) + f64(x2), gamma)[0] + f64(beta)
    y1, y2, _ = call("npu_add_rms_norm_quant", x1, x2, gamma, first, second, beta)
    assert_rounds(y1, y / f64(first) + f64(second))
    assert not y2.any()
    y2 = call("npu_add_rms_norm_quant", x1, x2, gamma, first, None, beta, second * 32, div_mode=False)[1]
    assert_rounds(y2, y * f64(second) * 32)

    name = "npu_add_rms_norm_dynamic_quant"
    y1, y2, _, scale1, scale2 = call(
        name, x1, x2, gamma, beta=beta, smooth_scale1=first, smooth_scale2=second
    )
    assert_dynamic(y1, scale1, y * f64(first))
    assert_dynamic(y2, scale2, y * f64(second))
    y1, y2, _, scale1, scale2 = call(
        name, x1, x2, gamma, beta=beta, output_mask=[False, True], y_dtype=torch.quint4x2
    )
    assert (y1.shape, y1.dtype, scale1.shape) == ((), torch.int32, ())
    assert_same(y2, packed(np.rint(y * 7 / np.abs(y).max(axis=1, keepdims=True))))


@EVERY_FLOAT
def test_activations(rng, dtype):
    x = normal(rng, 3, 4, 6, dtype=dtype)
    v = f64(x)
    assert_close(call("npu_swiglu", x, 1), swiglu(v[:, :2], v[:, 2:]), dtype)
    assert_close(call("fast_gelu", x), v * sigmoid(1.702 * v), dtype)
    assert_close(call("npu_clipped_swiglu", x), clipped(v[..., ::2], v[..., 1::2], 7, 1.702, 1), dtype)
    expected = clipped(v[:, :2], v[:, 2:], 0.5, 2, 3)
    expected[2:] = 0
    options = {"dim": 1, "alpha": 2, "limit": 0.5, "bias": 3, "interleaved": False}
    assert_close(call("npu_clipped_swiglu", x, group_index=npu([0, 2]), **options), expected, dtype)


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("mode", [0, 1, 2])
def test_dequant_swiglu_quant(rng, mode, left):
    x, experts = npu(rng.integers(-3, 4, (5, 8)), torch.int32), [0, 2, 2, 2]
    weight, token, smooth, offset = normal(rng, 3, 8), normal(rng, 5, 1), normal(rng, 3, 4), normal(rng, 3, 1)
    v = f64(x)[:4] * f64(weight)[experts] * f64(token)[:4]
    a, b = (v[:, ::2], v[:, 1::2]) if mode == 1 else (v[:, :4], v[:, 4:]) if left else (v[:, 4:], v[:, :4])
    gated = clipped(a, b, 1.5, 1.702, 1) if mode else swiglu(a, b)
    options = {
        "weight_scale": weight,
        "activation_scale": token,
        "quant_scale": smooth,
        "quant_offset": offset,
    }
    options |= {"group_index": npu([1, 0, 3]), "swiglu_mode": mode, "activate_left": left, "clamp_limit": 1.5}
    unused = [(0, 1), (0, 0)]
    dynamic = call("npu_dequant_swiglu_quant", x, quant_mode=1, **options)
    assert_dynamic(*dynamic, np.pad(gated * f64(smooth)[experts], unused))
    codes, scale = call("npu_dequant_swiglu_quant", x, **options)
    assert_rounds(codes, np.pad(gated / f64(smooth)[experts] + f64(offset)[experts], unused))
    assert not scale.any()


def test_kronecker_quant(rng):
    x, p1, p2 = (normal(rng, *shape, dtype=float16) for shape in [(3, 2, 8), (2, 2), (8, 8)])
    z = f64(p1) @ narrowed(f64(x) @ f64(p2), float16)
    expected = np.abs(z).max(axis=(1, 2)) * 0.8 / 7
    codes, scale = call("npu_kronecker_quant", x, p1, p2, 0.8)
    assert_close(scale, expected, float32)
    assert_same(codes, packed(np.rint(z / expected[:, None, None]).clip(-8, 7)))


@pytest.mark.parametrize("name", ["npu_dynamic_quant", "npu_dynamic_quant_asymmetric"])
def test_per_channel_quantisation_is_per_token_quantisation_of_the_transpose(rng, name):
    x, smooth = normal(rng, 2, 5, 8, dtype=float16), normal(rng, 5, dtype=float16)
    codes, *parameters = call(name, x, smooth_scales=smooth, quant_mode="perchannel")
    torch.testing.assert_close(
        [codes.mT, *parameters], call(name, x.mT, smooth_scales=smooth), rtol=0, atol=0
    )


@EVERY_FLOAT
@pytest.mark.parametrize("mode", ["half", "interleave"])
def test_rope_in_place_and_not(rng, dtype, mode):
    fused, cos, sin = (normal(rng, 2, 3, *shape, dtype=dtype) for shape in [(5, 8), (1, 4), (1, 4)])
    expected = rope(f64(fused), f64(cos), f64(sin), mode)
    cos, sin = (t.repeat(1, 1, 1, 2) if mode == "half" else t.repeat_interleave(2, -1) for t in (cos, sin))
    assert_close(call("npu_rotary_mul", fused, cos, sin, mode), expected, dtype)
    query, key = fused.split([3, 2], dim=2)
    returned = torch_npu.npu_apply_rotary_pos_emb(query, key, cos, sin, rotary_mode=mode)
    assert returned[0] is query and returned[1] is key
    assert_close(fused, expected, dtype)


@pytest.mark.parametrize("mode", ["half", "interleave"])
@pytest.mark.parametrize(
    ("sections", "cache_mode", "rows"),
    [
        ([0, 0, 0], "interleave", None),
        ([3, 1, 1], "interleave", [0, 1, 2, 0, 0]),
        ([2, 0, 1, 2], "default", [0, 0, 2, 3, 3]),
    ],
)
def test_mrope(rng, mode, sections, cache_mode, rows):
    positions, cache = rng.integers(9, size=(len(sections), 3)), normal(rng, 9, 10)
    query, key = normal(rng, 3, 24), normal(rng, 3, 12)
    by_pair = positions[rows or [0] * 5].T
    cos, sin = (f64(cache)[by_pair, np.arange(5) + shift][:, None] for shift in (0, 5))
    options = {"mrope_section": sections, "rotary_mode": mode, "cache_mode": cache_mode}
    results = call("npu_mrope", npu(positions if rows else positions[0]), query, key, cache, 12, **options)
    for x, found in zip((query, key), results, strict=True):
        heads = f64(x).reshape(3, -1, 12)
        heads[..., :10] = rope(heads[..., :10], cos, sin, mode)
        assert_close(found, heads.reshape(3, -1), float32)


def _sigmoid_weights(x):
    best = x.sigmoid().topk(3).values
    return 2 * best / (best.sum(1, keepdim=True) + 0.1)


_PICKS, _PLACES = torch.tensor([[1, 0], [2, 1], [0, 2]]), torch.tensor([4, 0, 5, 0, 1, 2])
DERIVATIVES = {
    "rms_norm": (
        [(2, 3, 4), (3, 4)],
        lambda x, gamma: torch_npu.npu_rms_norm(x, gamma)[0],
        lambda x, gamma: functional.rms_norm(x, (3, 4), gamma, 1e-6),
    ),
    "swiglu": ([(4, 3)], lambda x: torch_npu.npu_swiglu(x, 0), lambda x: functional.silu(x[:2]) * x[2:]),
    "fast_gelu": ([(5,)], torch_npu.npu_fast_gelu, lambda x: x * (1.702 * x).sigmoid()),
    "rotary_mul": (
        [(2, 3, 4), (1, 3, 4), (1, 3, 4)],
        torch_npu.npu_rotary_mul,
        lambda x, cos, sin: x * cos + torch.cat([-x[..., 2:], x[..., :2]], -1) * sin,
    ),
    "softmax gating": (
        [(3, 8)],
        lambda x: torch_npu.npu_moe_gating_top_k(x, 3)[0],
        lambda x: x.softmax(1).topk(3).values,
    ),
    "sigmoid gating": (
        [(3, 8)],
        lambda x: torch_npu.npu_moe_gating_top_k(x, 3, norm_type=1, routed_scaling_factor=2, eps=0.1)[0],
        _sigmoid_weights,
    ),
    "permute": (
        [(3, 4)],
        lambda x: torch_npu.npu_moe_token_permute(x, _PICKS.npu(), -1)[0],
        lambda x: x[[0, 2, 0, 1, 1]],
    ),
    "unpermute": (
        [(5, 4), (3, 2)],
        lambda x, probs: torch_npu.npu_moe_token_unpermute(x, _PLACES.npu(), probs),
        lambda x, probs: (functional.pad(x, (0, 0, 0, 1))[_PLACES].view(3, 2, 4) * probs[..., None]).sum(1),
    ),
}


@pytest.mark.parametrize("dtype", [float32, bfloat16], ids=str)
@pytest.mark.parametrize("name", DERIVATIVES)
def test_derivatives(rng, name, dtype):
    shapes, op, formula = DERIVATIVES[name]
    inputs = [normal(rng, *shape, dtype=dtype).requires_grad_() for shape in shapes]
    wide = [torch.tensor(f64(x), requires_grad=True) for x in inputs]
    result, expected = op(*inputs), formula(*wide)
    assert_close(result, f64(expected), dtype)
    grad = normal(rng, *result.shape, dtype=dtype)
    result.backward(grad)
    expected.backward(grad.cpu().double())
    for x, reference in zip(inputs, wide, strict=True):
        assert_close(x.grad, f64(reference.grad), dtype)
