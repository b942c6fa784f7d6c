"""Storing in a paged KV cache, and attention over it, for a ragged batch."""

import jax
import numpy as np
import pytest

from abele_kernels import PagedCache, Places, _native, paged_attention, store_in_pages
from tests.abele_kernels.attention_reference import attention

TABLE = np.int32([[5, 0, 3, 8], [7, 2, -1, -1], [1, 6, 4, -1]])
PAGE, DEPTH, PAIRS = 24, 32, 6


def empty_cache(key_type, value_type):
    shape = (9, 2, 2, PAGE, DEPTH)
    keys, values = (np.full(shape, 99 if t == np.int8 else np.nan, t) for t in (key_type, value_type))
    return PagedCache(keys, values, np.full((9, 2, 2, 2, PAGE), np.nan, np.float32))


@pytest.mark.parametrize(
    ("key_type", "value_type", "size", "tolerance"),
    [(np.float32, np.float32, 1, 1e-5), (np.float16, np.int8, 1e9, 2e-2), (np.int8, np.float16, 1e-9, 2e-2)],
)
def test_sequences_that_share_batches_get_their_own_results(kernel, key_type, value_type, size, tolerance):
    rng, interleaved = np.random.default_rng(0), key_type == np.float16
    heads = rng.standard_normal((3, 80, 8, DEPTH), np.float32)
    heads[:, :, :4] /= size
    heads[:, :, 4:] *= size
    angles = rng.uniform(0, 6, (80, PAIRS)).astype(np.float32)

    first = np.arange(PAIRS) * (2 if interleaved else 1)
    second, rotated = first + (1 if interleaved else PAIRS), heads[:, :, :6].astype(np.float64)
    points = (rotated[..., first] + 1j * rotated[..., second]) * np.exp(1j * angles[:, None])
    rotated[..., first], rotated[..., second] = points.real, points.imag
    expected = [
        attention(r[:, :4], r[None, :, 4:].swapaxes(1, 2), h[None, :, 6:].swapaxes(1, 2), 0, 0)
        for r, h in zip(rotated, heads, strict=True)
    ]

    @jax.jit
    def run(heads, angles, cache, places):
        cos, sin = jax.numpy.cos(angles), jax.numpy.sin(angles)
        queries, cache = store_in_pages(heads, cos, sin, cache, places, 1, interleaved=interleaved)
        return paged_attention(queries, cache, places, 1), cache

    cache = empty_cache(key_type, value_type)
    for runs in [(0, 0, 60), (2, 0, 3)], [(1, 0, 1), (2, 3, 49), (0, 60, 61)], [(0, 61, 63), (2, 49, 50)]:
        tokens = [(-1, 0)] + [(slot, at) for slot, start, end in runs for at in range(start, end)]
        slots, positions = np.int32(tokens + [(-1, 70)] * (64 - len(tokens))).T
        output, cache = run(
            heads[slots, positions], angles[positions], cache, Places(TABLE, slots, positions)
        )
        right = np.array(expected)[slots, positions] * (slots >= 0)[:, None, None]
        np.testing.assert_allclose(output / size, right / size, atol=tolerance, equal_nan=False)


@pytest.mark.parametrize(
    ("entry_type", "depth", "options"),
    [
        (np.float16, 64, {}),
        (np.int8, 128, {"window": 70, "soft_cap": 3.0}),
        (np.float16, 256, {"alibi_slopes": np.float32([0.5, 0.1, 0, 0.01, 0.2, 1])}),
        (np.float16, 40, {}),
    ],
)
def test_rounded_products_are_close_and_ignore_what_is_hidden(native_kernel, entry_type, depth, options):
    rng, start, tokens = np.random.default_rng(0), 121, 75
    keys, values = rng.integers(-127, 128, (2, 4, 1, 2, 64, depth)).astype(entry_type)
    scales = (rng.uniform(0.1, 1, (4, 1, 2, 2, 64)) * np.array([[0.03], [1e8]])).astype(np.float32)
    q = rng.standard_normal((tokens, 6, depth), np.float32)
    # The largest sums that there can be.
    q[3], keys[0, 0, :, 60], values[1] = 1, 127, -127
    whole = [
        (part * scales[..., index, :, None]).transpose(1, 2, 0, 3, 4).reshape(1, 2, -1, depth)
        for index, part in enumerate((keys, values))
    ]
    expected = attention(q, *whole, 0, start, **options)

    scales[3, :, :, :, 3:] = np.nan
    if entry_type == np.float16:
        values[3, 0, :, 2, 5] = np.inf
    positions = np.arange(start, start + tokens, dtype=np.int32)
    places = Places(np.int32([[0, 1, 2, 3]]), 0 * positions, positions)
    found = np.asarray(
        paged_attention(q, PagedCache(keys, values, scales), places, 0, may_round=True, **options)
    )
    np.testing.assert_allclose(found[:-2], expected[:-2], atol=1.5e-3 * np.abs(expected).max())
    assert np.isnan(found[-1]).all()
    assert np.isfinite(found[-2]).all() == (entry_type == np.int8)


@pytest.mark.parametrize(("most_streamed", "may_round"), [(0, False), (0, True), (16, False)])
def test_a_token_s_result_is_the_same_alone_and_with_others(native_kernel, most_streamed, may_round):
    rng = np.random.default_rng(0)
    keys, values = rng.standard_normal((2, 9, 1, 2, 64, DEPTH), np.float32)
    cache = PagedCache(keys, values, rng.uniform(1, 2, (9, 1, 2, 2, 64)).astype(np.float32))
    q, positions = rng.standard_normal((11, 6, DEPTH), np.float32), np.arange(506, 517, dtype=np.int32)

    def attend(slots):
        places = Places(np.arange(9, dtype=np.int32)[None], np.int32(slots), positions)
        return np.asarray(
            paged_attention(q, cache, places, 0, window=400, most_streamed=most_streamed, may_round=may_round)
        )

    np.testing.assert_array_equal(attend([0] * 11), sum(attend(row - 1) for row in np.eye(11)))


@pytest.mark.parametrize(("slot", "position", "message"), [(3, 0, "slot 3"), (1, 48, "page -1")])
def test_a_token_with_no_page_is_refused(slot, position, message):
    places = Places(TABLE, np.int32([slot]), np.int32([position]))
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=message):
        np.asarray(paged_attention(np.ones((1, 2, DEPTH), np.float32), empty_cache("f2", "f2"), places, 0))


@pytest.mark.parametrize(
    "spoil", [lambda x: x[..., None, None], lambda x: np.zeros_like(x, np.uint8)], ids=["shape", "type"]
)
@pytest.mark.parametrize("operand", range(9))
def test_the_handler_checks_its_operands_itself(operand, spoil):
    q, zero = np.ones((1, 2, DEPTH), np.float32), np.int32([0])
    operands = [q, np.float32([]), *empty_cache("f2", "f2"), TABLE, zero, zero, zero.reshape(())]
    operands[operand] = spoil(operands[operand])
    handler = jax.ffi.ffi_call(_native.CACHED_ATTENTION, jax.ShapeDtypeStruct(q.shape, q.dtype))
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=r"do not fit|must be"):
        np.asarray(
            handler(
                *operands,
                kernel="portable",
                scale=q.max(),
                soft_cap=q.max(),
                window=np.int64(9),
                most_streamed=np.int64(4),
                may_round=False,
            )
        )
