"""`round_group`, against a loop over rows and candidates."""

import numpy as np
import pytest

from abele_kernels import available_kernels, round_group


def rounded(targets, feed, costs, levels, scale, offset):
    values, cost = np.zeros(len(targets)), 0
    for j, target in enumerate(targets):
        wanted, grid = target - feed[j, :j] @ values[:j], levels * scale + offset
        values[j] = grid[np.abs(grid - wanted).argmin()]
        cost += costs[j] * (wanted - values[j]) ** 2
    return cost, values


@pytest.mark.parametrize("levels", [np.arange(-4.0, 4), np.array([-9.0, -4, -1, 0, 2, 7])], ids=len)
def test_each_row_takes_its_cheapest_candidate(levels, monkeypatch):
    rng = np.random.default_rng(0)
    targets, feed, costs = rng.normal(size=(7, 32)), 0.3 * rng.normal(size=(7, 7)), rng.uniform(1, 5, 7)
    scales, offsets = rng.normal(0, 0.5, (2, 6, 32))
    scales[0] = 0
    tried = [
        [rounded(targets[:, r], feed, costs, levels, scales[c, r], offsets[c, r]) for c in range(6)]
        for r in range(32)
    ]
    best = [min(range(6), key=lambda c: row[c][0]) for row in tried]
    for kernel in available_kernels():
        monkeypatch.setenv("ABELE_KERNEL", kernel)
        choices, codes, values = round_group(targets, feed, costs, levels, scales, offsets)
        assert choices.tolist() == best
        np.testing.assert_allclose(
            values.T, [row[c][1] for row, c in zip(tried, best, strict=True)], atol=1e-5
        )
        chosen = choices, np.arange(32)
        np.testing.assert_allclose(levels[codes] * scales[chosen] + offsets[chosen], values, atol=1e-5)


def test_shapes_that_the_kernel_would_overrun_are_refused():
    with pytest.raises(ValueError, match="do not fit together"):
        round_group(np.ones((4, 8)), np.ones((4, 4)), np.ones(4), np.arange(4), *np.ones((2, 3, 8)))
