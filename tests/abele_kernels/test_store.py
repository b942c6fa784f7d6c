"""Turning heads, and writing them to a cache."""

import jax
import numpy as np
import pytest

from abele_kernels import store_in_cache

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("depth", "pairs", "dtype"), [(64, 32, np.float16), (7, 2, np.float32), (5, 0, np.float16)]
)
def test_each_replica_writes_only_its_own_window(kernel, depth, pairs, dtype):
    heads = RANDOM.normal(size=(2, 3, 8, depth)).astype(np.float32)
    angles = RANDOM.uniform(0, 6, (3, pairs)).astype(np.float32)
    keys, values = RANDOM.normal(size=(2, 2, 3, 2, 9, depth)).astype(dtype)
    starts = np.int32([0, 6])
    mapped = jax.vmap(store_in_cache, (0, None, None, 0, 0, None, 0))
    found = mapped(heads, np.cos(angles), np.sin(angles), keys, values, np.int32(1), starts)

    points = (heads[..., :pairs] + 1j * heads[..., pairs : 2 * pairs]) * np.exp(1j * angles[:, None])
    turned = np.concatenate([points.real, points.imag, heads[..., 2 * pairs :]], axis=-1)
    keys, values = keys.copy(), values.copy()
    for replica, start in enumerate(starts):
        keys[replica, 1, :, start : start + 3] = turned[replica, :, 4:6].swapaxes(0, 1)
        values[replica, 1, :, start : start + 3] = heads[replica, :, 6:].swapaxes(0, 1)
    np.testing.assert_allclose(found[0], turned[:, :, :4], atol=1e-6)
    np.testing.assert_allclose(found[1], keys, rtol=np.finfo(dtype).eps, atol=1e-6)
    np.testing.assert_array_equal(found[2], values)


@pytest.mark.filterwarnings("ignore:overflow")
def test_rounding_to_float16_is_numpy_s_on_and_beside_every_tie():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves + np.append(halves[1:], np.float32(65536))) / 2
    row = np.concatenate(
        [halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [1e9, np.inf, np.nan]]
    )
    row = np.float32([*row, *-row])
    cache, none = np.zeros((1, 1, 1, len(row)), np.float16), np.zeros((1, 0), np.float32)
    stored = store_in_cache(np.tile(row, (1, 3, 1)), none, none, cache, cache, np.int32(0), np.int32(0))[2]
    np.testing.assert_array_equal(np.ravel(stored), row.astype(np.float16))


@pytest.mark.parametrize(
    ("layer", "start", "depth", "message"),
    [
        (2, 0, 4, "outside the cache"),
        (0, 3, 4, "outside the cache"),
        (0, -1, 4, "outside"),
        (0, 0, 6, "do not fit"),
    ],
)
def test_what_does_not_fit_the_cache_is_refused(layer, start, depth, message):
    heads, angles, cache = (np.zeros(shape, np.float32) for shape in ((2, 3, depth), (2, 2), (2, 1, 4, 4)))
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=message):
        jax.block_until_ready(
            store_in_cache(heads, angles, angles, cache, cache, np.int32(layer), np.int32(start))
        )
