"""Rounding that makes up for each column's error with the columns still to come.

This is GPTQ (Frantar, Ashkboos, Hoefler and Alistarh, arXiv 2210.17323), with the columns in order of
importance and the levels fixed beforehand, so that the groups stay consecutive.
"""

from typing import NamedTuple

import numpy as np

from abele.quantization.ranges import Levels, search_levels

# Added to the diagonal, as a fraction of its mean, so that rare directions are not fitted to noise.
_DAMPING = 0.02
_BLOCK_COLUMNS = 64


class Moments(NamedTuple):
    """Sums over tokens, where x is a layer's input in the float model and z in the one quantised so far."""

    zz: np.ndarray
    xz: np.ndarray


def compensated(weight: np.ndarray, moments: Moments, group_size: int) -> tuple[np.ndarray, Levels]:
    """Codes `(out, G, g)` and levels whose product with z is closest to that of `weight` with x."""
    # Only here, since it would delay the start of every command.
    import scipy.linalg

    rows, columns = weight.shape
    diagonal = moments.zz.diagonal()
    hessian = moments.zz + (_DAMPING * diagonal.mean() or 1) * np.eye(columns)
    # Reversed, so that the most important column, which is rounded first, is the last to be factored.
    order = np.argsort(diagonal, kind="stable")
    factor = scipy.linalg.cholesky(hessian[np.ix_(order, order)], lower=True)

    # The float weights that best undo the error of the layers before.
    target = weight.T[order]
    drift = (weight @ (moments.xz - moments.zz).astype(np.float32)).T[order]
    target = target + scipy.linalg.cho_solve((factor.astype(np.float32), True), drift)
    restore = np.argsort(order)

    importance = np.square(factor.diagonal())[restore].reshape(-1, group_size)
    levels = search_levels(np.ascontiguousarray(target[restore].T).reshape(rows, -1, group_size), importance)
    codes = _round_from_the_last(
        target, (factor / factor.diagonal()).astype(np.float32), levels, order // group_size
    )
    return codes[restore].T.reshape(rows, -1, group_size), levels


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
