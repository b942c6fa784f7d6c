"""What a matrix's inputs say about the cost of its rounding errors."""

from typing import NamedTuple, Self

import numpy as np
import scipy  # Its parts load when they are first used, and `linalg` takes longer than opening a model.

# Times the root of columns over tokens, which is how the noise of an estimated covariance grows. It is
# far more than GPTQ's usual 1%, which fits the calibration text at the expense of every other.
_DAMPING = 0.4
# Keeps the factorisation sound in float32, beside the huge activations of a first token.
_LEAST_DAMPING = 1e-3


class Hessian(NamedTuple):
    """The cost of the errors `e` of a row, whose columns are in the `order` in which they are rounded.

    It is the sum of `costs * (e + e @ feed) ** 2`. `feed` is strictly upper triangular, or None for zeros.
    """

    order: np.ndarray
    costs: np.ndarray
    feed: np.ndarray | None

    @classmethod
    def identity(cls, columns: int) -> Self:
        """Every error costs its square."""
        return cls(np.arange(columns), np.ones(columns, np.float32), None)

    def cost(self, errors: np.ndarray) -> float:
        """That of all the rows of `errors (columns, rows)`."""
        carried = errors if self.feed is None else errors + self.feed.T @ errors
        return float(self.costs @ np.square(carried).sum(axis=1, dtype=np.float64))


class Moments:
    """Gathers `x.T @ x`, in no more memory than that or the inputs `x` would take."""

    def __init__(self, columns: int) -> None:
        self._columns, self._tokens = columns, 0
        self._pending: list[np.ndarray] = []
        self._sum: np.ndarray | None = None
        self._squares = np.zeros(columns)

    def add(self, x: np.ndarray, *, is_typical: bool = True) -> None:
        """Take more inputs `(tokens, columns)`. Only typical ones set the damping."""
        self._pending.append(x)
        if is_typical:
            self._tokens += len(x)
            self._squares += np.einsum("ti,ti->i", x, x)
        # NumPy's threads and XLA's each spin for a while after their work, so they take turns rarely.
        if sum(map(len, self._pending)) >= max(self._columns, 2048):
            self._fold()

    def hessian(self, group_size: int) -> Hessian:
        """The damped and factored sum, with the groups and then their columns in order of importance."""
        if not self._squares.any():
            return Hessian.identity(self._columns)
        total, self._sum = self._fold(), None
        typical = self._squares + (np.median(self._squares) or self._squares.mean())
        damping = _DAMPING * np.sqrt(self._columns / self._tokens) * typical
        total[np.diag_indices_from(total)] += damping + _LEAST_DAMPING * total.diagonal()
        order = _by_importance(total.diagonal(), group_size)
        # The column that is rounded first is the last to be factored.
        total = total.take(order[::-1], axis=0).take(order[::-1], axis=1)
        total /= total.diagonal().mean(dtype=np.float64).astype(np.float32)
        factor = scipy.linalg.cholesky(total.T, lower=True, overwrite_a=True, check_finite=False)[::-1, ::-1]
        pivots = factor.diagonal()
        feed = factor / pivots
        np.fill_diagonal(feed, 0)
        return Hessian(order, np.square(pivots), feed)

    def _fold(self) -> np.ndarray:
        if self._pending:
            x, self._pending = np.concatenate(self._pending), []
            added = x.T @ x
            self._sum = added if self._sum is None else np.add(self._sum, added, out=self._sum)
        assert self._sum is not None
        return self._sum


def _by_importance(diagonal: np.ndarray, group_size: int) -> np.ndarray:
    """Groups stay together, so that each one's scale can suit the errors that were carried into it."""
    groups = np.arange(len(diagonal)) // group_size
    importance = np.bincount(groups, np.log(diagonal)) / np.bincount(groups)
    return np.lexsort((-diagonal, groups, -importance[groups]))
