"""Attention over a key-value cache."""

import jax
import numpy as np
import pytest
from jax import P, lax

from abele_kernels import cached_attention
from tests.abele_kernels.attention_reference import assert_is_attention, attention, random_operands

# (heads, heads of the cache, depth)
HEADS = [(1, 1, 1), (2, 2, 16), (4, 2, 20), (9, 3, 64), (4, 1, 80), (7, 1, 48), (2, 1, 256), (3, 3, 7)]
# (tokens, start)
STEPS = [(1, 0), (1, 14), (1, 255), (1, 256), (1, 530), (2, 47), (3, 0), (5, 44), (29, 0), (37, 101)]

one_or_many_tokens = pytest.mark.parametrize("tokens", [1, 21])


def test_worked_example(kernel):
    # The second token's scores are 0 and ln 3, so it weighs the values 1 to 3.
    q = np.full((2, 1, 16), np.log(3) / 4, np.float32)
    keys, values = (np.float16(rows).reshape(1, 1, 3, 1).repeat(16, 3) for rows in ([0, 1, 9], [4, 8, 99]))
    np.testing.assert_allclose(cached_attention(q, keys, values, 0, 0)[:, 0, 0], [4, 7], rtol=1e-6)


@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_shapes_that_fit_no_tile(native_kernel, heads):
    cases = [random_operands(*step, *heads) for step in STEPS]
    cases += [random_operands(tokens, 70, *heads, np.float32, spare=0) for tokens in (1, 11)]
    outputs = jax.jit(lambda cases: [cached_attention(*case) for case in cases])(cases)
    for output, case in zip(outputs, cases, strict=True):
        assert_is_attention(output, *case)


@pytest.mark.parametrize(
    "sizes", [(1, 1030, 15, 5, 64), (70, 200, 9, 3, 64), (2, 5, 2, 1, 260), (0, 5, 2, 1, 16)], ids=str
)
def test_long_deep_and_empty_on_every_path(kernel, sizes):
    operands = random_operands(*sizes)
    assert_is_attention(cached_attention(*operands), *operands)


@one_or_many_tokens
def test_large_scores_do_not_overflow(kernel, tokens):
    q, *rest = random_operands(tokens, 300, 4, 2, 32)
    assert_is_attention(cached_attention(100 * q, *rest), 100 * q, *rest, tolerance=1e-3)


@one_or_many_tokens
@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_a_bad_query_or_key_spoils_only_what_depends_on_it(kernel, tokens, value):
    operands = q, keys, *_ = random_operands(tokens, 300, 4, 2, 32)
    q[0, 1, 5] = keys[1, 1, 300 + tokens // 2, 0] = value
    with np.errstate(invalid="ignore"):
        expected = attention(*operands)
    assert np.isnan(expected).any()
    np.testing.assert_allclose(cached_attention(*operands), expected, atol=1e-5, equal_nan=True)


@one_or_many_tokens
def test_scale_window_soft_cap_and_alibi(kernel, tokens):
    operands = random_operands(tokens, 530, 6, 2, 32)
    options = {"scale": 0.3, "window": 290, "soft_cap": 4.0, "alibi_slopes": 0.4 ** np.arange(1, 7)}
    assert_is_attention(cached_attention(*operands, **options), *operands, **options)


@pytest.mark.parametrize("tokens", [2, 21])
def test_what_a_token_does_not_see_has_no_effect_even_if_it_is_nan(kernel, tokens):
    operands = _, keys, values, *_ = random_operands(tokens, 40, 4, 2, 32)
    values[1, 0, 39 + tokens] = keys[1, 1, 39 + tokens] = np.nan
    values[1, :, :11] = keys[1, :, :10] = np.nan
    output = cached_attention(*operands, window=31)
    assert np.isfinite(output[1:-1]).all()
    np.testing.assert_allclose(output, attention(*operands, window=31), atol=1e-5, equal_nan=True)


@pytest.mark.parametrize(
    "axes", [(0, 0, 0, 0, 0), (0, None, None, None, None), (None, None, None, 0, 0)], ids=str
)
def test_vmap(kernel, axes):
    rng = np.random.default_rng(0)
    q, cache = (
        rng.standard_normal((3, 2, 4, 16), np.float32),
        rng.standard_normal((2, 3, 2, 2, 9, 16), np.float32),
    )
    batched = list(zip([q, *cache, np.int32([1, 0, 1]), np.int32([7, 0, 3])], axes, strict=True))
    outputs = jax.vmap(cached_attention, axes)(*(value if axis == 0 else value[0] for value, axis in batched))
    for index, output in enumerate(outputs):
        assert_is_attention(output, *(value[index if axis == 0 else 0] for value, axis in batched))


def test_shard_map_over_heads(kernel):
    operands = random_operands(2, 5, 4, 2, 16)
    mesh, heads = jax.sharding.Mesh(jax.devices()[:1], "heads"), P(None, "heads")
    sharded = jax.shard_map(cached_attention, mesh=mesh, in_specs=(heads,) * 3 + (P(),) * 2, out_specs=heads)
    assert_is_attention(jax.jit(sharded)(*operands), *operands)


def test_a_cache_that_is_updated_in_a_loop_is_not_copied(native_kernel):
    def step(q, keys, values, start):
        def attend(layer, state):
            q, *cache = state
            entry = q.astype(np.float16).reshape(1, 4, 1, 64)
            cache = [lax.dynamic_update_slice(part, entry, (layer, 0, start, 0)) for part in cache]
            return cached_attention(q, *cache, layer, start), *cache

        return lax.fori_loop(0, 8, attend, (q, keys, values))

    cache = jax.ShapeDtypeStruct((8, 4, 4096, 64), np.float16)
    lowered = jax.jit(step, donate_argnums=(1, 2)).lower(np.zeros((1, 4, 64), np.float32), cache, cache, 0)
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 2**16


@pytest.mark.parametrize(
    ("layer", "start", "message"),
    [
        (3, 0, "layer 3"),
        (-1, 0, "layer -1"),
        (1, -1, "position -1"),
        (1, 6, "cache of 7 positions"),
        (1, 2**31 - 1, "cache of 7 positions"),
    ],
)
def test_indices_outside_the_cache(kernel, layer, start, message):
    q, cache = np.ones((2, 2, 16), np.float32), np.ones((3, 1, 7, 16), np.float16)
    if kernel == "xla":
        assert np.isnan(cached_attention(q, cache, cache, layer, start)).all(axis=(1, 2)).any()
    else:
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
            np.asarray(cached_attention(q, cache, cache, layer, start))


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("q", (2, 4, 16), np.float16),
        ("values", (3, 2, 10, 16), np.float32),
        ("layer", (), np.uint32),
        ("start", (), np.float32),
        ("q", (2, 3, 16), np.float32),
        ("q", (2, 4, 8), np.float32),
        ("q", (4, 16), np.float32),
        ("keys", (3, 2, 9, 16), np.float16),
        ("values", (2, 10, 16), np.float16),
        ("start", (1,), np.int32),
    ],
)
def test_operands_that_do_not_fit_are_refused(name, shape, dtype):
    good = dict(zip(["q", "keys", "values", "layer", "start"], random_operands(2, 5, 4, 2, 16), strict=True))
    with pytest.raises(ValueError if dtype == good[name].dtype else TypeError, match=name):
        cached_attention(**{**good, name: np.zeros(shape, dtype)})
