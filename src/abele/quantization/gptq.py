"""Rounding that makes up for each column's error with the columns still to come.

This is GPTQ (Frantar, Ashkboos, Hoefler and Alistarh, arXiv 2210.17323), with the columns in order of
importance and the levels fixed beforehand, so that the groups stay consecutive.
"""

import numpy as np

from abele.quantization.ranges import Levels, search_levels

# Keeps rare directions from being fitted to noise. It is a fraction of each diagonal entry and of their
# median, since a few huge activations would dominate the mean.
_DAMPING = 0.02
_BLOCK_COLUMNS = 64


def compensated(weight: np.ndarray, moments: np.ndarray, group_size: int) -> tuple[np.ndarray, Levels]:
    """Codes `(out, G, g)` and levels that keep `x @ weight.T` closest, where `moments` is `x.T @ x`."""
    diagonal = moments.diagonal().astype(np.float64)
    hessian = moments + np.diag(_DAMPING * (diagonal + (np.median(diagonal) or 1)))
    # The most important column, which is rounded first, is the last to be factored.
    order = np.argsort(diagonal, kind="stable")
    restore = np.argsort(order)
    factor = np.linalg.cholesky(hessian[np.ix_(order, order)])

    groups = weight.reshape(len(weight), -1, group_size)
    levels = search_levels(groups, np.square(factor.diagonal())[restore].reshape(-1, group_size))
    feed = (factor / factor.diagonal()).astype(np.float32)
    codes = _round_from_the_last(weight.T[order], feed, levels, order // group_size)
    return codes[restore].T.reshape(groups.shape), levels


def _round_from_the_last(
    target: np.ndarray, feed: np.ndarray, levels: Levels, group_of: np.ndarray
) -> np.ndarray:
    """The codes of `target (in, out)`, where `feed[j, i]` of the error of input j is carried to input i."""
    scale, bias = (np.ascontiguousarray(part[..., 0].T, np.float32) for part in levels)
    codes, errors = np.empty(target.shape, np.uint8), np.empty_like(target)
    for stop in range(len(target), 0, -_BLOCK_COLUMNS):
        start = max(0, stop - _BLOCK_COLUMNS)
        wanted = target[start:stop] + feed[stop:, start:stop].T @ errors[stop:]
        for i in reversed(range(start, stop)):
            column = Levels(scale[group_of[i]], bias[group_of[i]])
            codes[i] = nearest = column.codes(
                wanted[i - start] + feed[i + 1 : stop, i] @ errors[i + 1 : stop]
            )
            errors[i] = target[i] - column.values(nearest)
    return codes
