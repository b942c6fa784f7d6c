import numpy as np
import pytest
import torch
from torch import float16, float32, int8, int32

import torch_npu
from helpers import assert_close, call, normal, npu
from reference import f64

COMPRESSED = torch.ones(2048, 2048, dtype=torch.bool).triu(1).npu()
LAYOUTS = {
    "BSND": lambda t: t,
    "BNSD": lambda t: t.transpose(1, 2),
    "BSH": lambda t: t.flatten(2),
    "SBH": lambda t: t.flatten(2).transpose(0, 1),
    "TND": lambda t: t.flatten(0, 1),
}


def attention(q, k, v, seen=None, scale=1.0):
    """For one sequence (S, N, D) in float64: the result, and the scores (N, Sq, Skv)."""
    q, k, v = (t.cpu().double().repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (q, k, v))
    scores = torch.einsum("ind,jnd->nij", q, k) * scale
    seen = torch.ones(scores.shape, dtype=torch.bool) if seen is None else torch.as_tensor(seen)
    weights = scores.exp() * seen
    result = torch.einsum("nij,jnd->ind", weights / weights.sum(2, keepdim=True).clamp(min=1e-99), v)
    return result, scores.masked_fill(~seen, -torch.inf)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("mode", "before", "after", "queries", "keys"),
    [
        (0, 9, -2, 40, 37),
        (1, 0, 0, 3, 5),
        (2, 0, 0, 40, 45),
        (3, 0, 0, 70, 35),
        (4, 7, 2, 40, 50),
        (4, -3, 1, 3, 5),
    ],
)
def test_training_attention_and_its_gradients(rng, monkeypatch, layout, mode, before, after, queries, keys):
    monkeypatch.setattr("torch_npu._ops.attention.blocks._BLOCK_SCORES", 1)
    inputs = [
        normal(rng, 2, *shape).requires_grad_() for shape in [(queries, 4, 6), (keys, 2, 6), (keys, 2, 3)]
    ]
    wide = [torch.tensor(f64(x), requires_grad=True) for x in inputs]
    hidden = rng.random((2, 4, queries + 1, keys + 2)) < 0.3
    distance = np.arange(keys) - np.arange(queries)[:, None] - (keys - queries) * (mode >= 3)
    band = distance <= 0 if mode in (2, 3) else (mode == 1) | (-before <= distance) & (distance <= after)
    seen = band & (~hidden[..., :queries, :keys] | (mode >= 2))
    expected, scores = map(
        torch.stack, zip(*(attention(*s, 0.4) for s in zip(*wide, seen, strict=True)), strict=True)
    )

    arrange = LAYOUTS[layout]
    options = {"actual_seq_qlen": [queries, 2 * queries, 0], "actual_seq_kvlen": [keys, 2 * keys, 0]}
    options |= {"sparse_mode": mode, "pre_tockens": before, "next_tockens": after, "scale": 0.4}
    mask = COMPRESSED if mode >= 2 else npu(hidden, torch.uint8)
    result, largest, total, *rest = torch_npu.npu_fusion_attention(
        *map(arrange, inputs), 4, layout, atten_mask=mask, **options
    )
    assert_close(result, f64(arrange(expected)), float32)
    assert largest.shape == ((2 * queries, 4, 8) if layout == "TND" else (2, 4, queries, 8))
    assert_close(largest.view(2, 4, queries, 8)[..., 7], f64(scores.amax(3)), float32)
    assert_close((largest + total.log()).view(2, 4, queries, 8)[..., 0], f64(scores.logsumexp(3)), float32)
    assert (rest[0].shape, rest[1:]) == ((0,), [0, 0, 0])
    grad = normal(rng, *result.shape)
    result.backward(grad)
    arrange(expected).backward(grad.cpu().double())
    for x, reference in zip(inputs, wide, strict=True):
        assert_close(x.grad, f64(reference.grad), float32)


def test_joined_sequences_may_be_empty_and_leave_rows_unused(rng):
    q, k = normal(rng, 7, 2, 4, dtype=float16), normal(rng, 9, 1, 4, dtype=float16)
    ends = [2, 2, 3, 6], [3, 4, 4, 8]
    expected = np.zeros((7, 2, 4))
    expected[:2], expected[3:6] = attention(q[:2], k[:3], k[:3])[0], attention(q[3:6], k[4:8], k[4:8])[0]
    options = {
        "actual_seq_qlen": ends[0],
        "actual_seq_kvlen": ends[1],
        "sparse_mode": 3,
        "softmax_layout": "TND",
    }
    result, largest, total = torch_npu.npu_fusion_attention(q, k, k, 2, "TND", **options)[:3]
    assert_close(result, expected, float16)
    options = {"actual_seq_lengths": ends[0], "actual_seq_lengths_kv": ends[1], "softmax_lse_flag": True}
    result, lse = call(
        "npu_fused_infer_attention_score",
        q,
        k,
        k,
        input_layout="TND",
        num_heads=2,
        num_key_value_heads=1,
        **options,
    )
    assert_close(result, expected, float16)
    assert_close(lse[:6], f64(largest + total.log())[:6, :, :1], float32)
    assert (lse[2, 0].item(), lse[6, 0].item()) == (-np.inf, 0)


def test_plain_lengths_and_a_single_query(rng):
    q, k = normal(rng, 2, 3, 2, 4, dtype=float16), normal(rng, 2, 5, 2, 4, dtype=float16)
    options = {
        "num_heads": 2,
        "input_layout": "BNSD_BSND",
        "actual_seq_lengths": [2],
        "actual_seq_lengths_kv": [4, 5, 9],
    }

    def run(q, **more):
        return call("npu_fused_infer_attention_score", *map(LAYOUTS["BNSD"], (q, k, k)), **options, **more)[0]

    result = run(q, atten_mask=COMPRESSED, sparse_mode=3)
    assert_close(result[0, :2], attention(q[0, :2], k[0, :4], k[0, :4], np.tri(2, 4, 2, bool))[0], float16)
    assert not result[:, 2].any()
    step = run(q[:, :1], atten_mask=COMPRESSED, sparse_mode=2)
    assert_close(step[1], attention(q[1, :1], k[1], k[1])[0], float16)
    step = run(q[:, :1], atten_mask=npu([[0, 0, 0, 0, 0], [1, 1, 0, 0, 0]], int8), next_tokens=0)
    assert_close(step[1], attention(q[1, :1], k[1, 2:], k[1, 2:])[0], float16)


@pytest.mark.parametrize("dtype", [float16, int8], ids=str)
@pytest.mark.parametrize("form", ["rows", "heads", "tiles", "joined tiles"])
def test_paged_caches(rng, form, dtype):
    lengths, table = [6, 0, 3], npu([[4, 1, -1], [99, 99, 99], [2, 99, 0]], int32)
    slots = npu([16, 17, 18, 19, 4, 5, 8, 9, 10, -1])
    q, (k, v) = normal(rng, 3, 4, 8, dtype=float16), npu(rng.integers(-3, 4, (2, 10, 2, 8)), dtype)
    shape = {"tiles": (2, 2, 4, 4), "joined tiles": (4, 4, 4)}.get(form, (4, 2, 8))
    caches = torch.full((2, 5, *shape), 99 if dtype == int8 else torch.nan, dtype=dtype, device="npu")
    torch_npu.npu_scatter_pa_kv_cache(k, v, *caches, slots, cache_mode="PA_NZ" if "tiles" in form else None)
    if "tiles" in form:
        assert caches[0].view(5, 4, 4, 4)[1, 3, 0, 1] == k[4].flatten()[13]
    views = {"rows": caches.flatten(3), "heads": caches.transpose(2, 3)}.get(
        form, caches.view(2, 5, 2, 2, 4, 4)
    )
    options = {"num_heads": 4, "num_key_value_heads": 2, "block_size": 4, "block_table": table, "scale": 0.3}
    if dtype == int8:
        scale, offset = normal(rng, 1, 16, dtype=float16), normal(rng, 1, dtype=float16)
        options |= {
            f"{name}_antiquant_{kind}": t
            for name in ("key", "value")
            for kind, t in (("scale", scale), ("offset", offset))
        }
        k, v = ((t.double() + offset) * scale.view(2, 8) for t in (k, v))
    parts = zip(q.split(1), k[:9].split(lengths), v[:9].split(lengths), strict=True)
    expected = torch.cat([attention(*part, scale=0.3)[0] for part in parts])
    options |= {"input_layout": "TND", "actual_seq_lengths": [1, 2, 3], "actual_seq_lengths_kv": lengths}
    assert_close(call("npu_fused_infer_attention_score", q, *views, **options)[0], expected, float16)
    if (form, dtype) == ("rows", float16):
        out = torch.ones_like(q)
        torch_npu._npu_paged_attention(q, *caches, 2, 4, 0.3, table, torch.tensor(lengths, dtype=int32), out)
        assert_close(out, expected, float16)


def test_scatters_copy_or_write_through_views():
    base = torch.zeros(2, 3, 4, 2, dtype=int8, device="npu")
    cache, ones = base[1], torch.ones(2, 2, 2, dtype=int8, device="npu")
    copy = call("scatter_update", cache, npu([2, 0]), ones, -2)
    assert copy[..., 0].tolist() == [[0, 0, 1, 1], [1, 1, 0, 0], [0, 0, 0, 0]]
    scales, zero_points = npu([[0.25, 0.5]]), npu([1, 2], int32)
    assert (
        torch_npu.npu_quant_scatter_(cache, npu([[2, 0], [2, 2]]), ones.half(), scales, zero_points) is cache
    )
    assert base[1, 2].tolist() == [[5, 4]] * 4
    assert torch_npu.npu_scatter_nd_update_(cache, npu([[[0, 3], [2, 1]]]), ones[:1]) is cache
    assert base[1, ..., 0].tolist() == [[0, 0, 0, 1], [0, 0, 0, 0], [5, 1, 5, 5]]
    assert not base[0].any()


def test_a_hidden_value_cannot_reach_the_result():
    ones, values = torch.ones(1, 3, 1, device="npu"), npu([[[2.0], [4.0], [torch.nan]]])
    result = torch_npu.npu_fusion_attention(
        ones, ones, values, 1, "BSH", atten_mask=COMPRESSED, sparse_mode=2
    )[0]
    assert_close(result.flatten(), [2, 3, np.nan], float32)
