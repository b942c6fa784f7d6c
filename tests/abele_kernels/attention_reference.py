"""The definition of attention over a cache in NumPy, in float64, and inputs to try it on."""

import numpy as np


def random_operands(tokens, start, heads, cache_heads, depth, dtype=np.float16, spare=3):
    """Layer 1 of 3 is filled up to the last token. Everything else is NaN."""
    rng = np.random.default_rng(tokens + start)
    q = 2 * rng.standard_normal((tokens, heads, depth), np.float32)
    keys, values = cache = np.full((2, 3, cache_heads, start + tokens + spare, depth), np.nan, dtype)
    cache[:, 1, :, : start + tokens] = rng.standard_normal((2, cache_heads, start + tokens, depth))
    return q, keys, values, np.int32(1), np.int32(start)


def attention(q, keys, values, layer, start, scale=None, window=None, soft_cap=None, alibi_slopes=None):
    output = np.empty(q.shape)
    group = q.shape[1] // keys.shape[1]
    k, v = (part[layer].astype(np.float64).repeat(group, axis=0) for part in (keys, values))
    for token, queries in enumerate(q):
        end = start + token + 1
        seen = np.arange(max(0, end - window) if window else 0, end)
        scores = queries[:, None] @ k[:, seen].mT * (scale or q.shape[2] ** -0.5)
        if soft_cap:
            scores = soft_cap * np.tanh(scores / soft_cap)
        if alibi_slopes is not None:
            scores -= alibi_slopes[:, None, None] * (end - 1 - seen)
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        output[token] = (weights / weights.sum(axis=-1, keepdims=True) @ v[:, seen])[:, 0]
    return output


def assert_is_attention(output, *operands, tolerance=1e-5, **options):
    assert (output.dtype, output.shape) == (np.float32, operands[0].shape)
    np.testing.assert_allclose(
        output, attention(*operands, **options), rtol=0, atol=tolerance, equal_nan=False
    )
