"""How much each matrix's rounding errors would move the model's predictions.

To second order, errors `E` in a matrix add `mean((g @ E @ x) ** 2) / 2` to the KL divergence, where `x` is a
token's input to it, and `g` the gradient of its output for the log-probability of tokens that the model
draws itself. So one backward pass measures every matrix.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from abele.checkpoints.checkpoint import Checkpoint
from abele.quantization.passes import EMBED, HEAD, Passes, Stage, Use
from abele.quantization.writing import draw
from abele.weights.source import WeightSource

# A whole window's logits, and their gradients, would take more memory than the head.
_LOGIT_ROWS = 64


class Sensitivity(NamedTuple):
    """What was measured of a matrix.

    Attributes:
        divergence: What its errors would add, as a multiple of their mean square relative to the weights'.
        first_token: How many other tokens a window's first is worth. Most heads attend to it, so an error
            there reaches every prediction.
    """

    divergence: float
    first_token: float


def measure(
    model: Checkpoint, passes: Passes, windows: Sequence[np.ndarray], report: Callable[[float], None]
) -> dict[str, Sensitivity]:
    """The sensitivity of each matrix by its name, on `windows` of one length. `report` gets the part done."""
    stages: list[Stage] = [EMBED, *range(model.architecture.layers)]
    states = [list(windows)]
    for done, stage in enumerate(stages):
        report(done / len(stages) / 3)
        states.append([passes.forward(stage, x) for x in states[-1]])

    rng, gradients = np.random.default_rng(0), []
    found: dict[str, Sensitivity] = {}
    backwards: list[Stage] = [HEAD, *reversed(stages)]
    for done, stage in enumerate(backwards):
        report((1 + 2 * done / len(backwards)) / 3)
        tallies: dict[str, _Tally] = defaultdict(lambda: _Tally(model.weights))
        for index, x in enumerate(states.pop()):
            if stage == HEAD:
                gradients.append(_through_the_head(passes, x, rng, tallies))
                continue
            gradients[index], uses = passes.backward(stage, x, gradients[index])
            for use in uses:
                tallies[use.spec.name].add(use, len(x))
        for name, tally in tallies.items():
            own = tally.result(len(windows))
            # A tied embedding was measured as the head too.
            head = found.get(name, own._replace(divergence=0))
            found[name] = head._replace(divergence=head.divergence + own.divergence)
    return found


def _through_the_head(
    passes: Passes, states: np.ndarray, rng: np.random.Generator, tallies: Mapping[str, "_Tally"]
) -> np.ndarray:
    """The gradient of the last hidden `states`, for the log-probabilities of tokens that are drawn here."""
    gradients = []
    for x in np.split(states, range(_LOGIT_ROWS, len(states), _LOGIT_ROWS)):
        tokens, chances = draw(passes.forward(HEAD, x), rng)
        chances[np.arange(len(tokens)), tokens] -= 1
        gradient, (use,) = passes.backward(HEAD, x, chances)
        tallies[use.spec.name].add(use, len(x))
        gradients.append(gradient)
    return np.concatenate(gradients)


class _Tally:
    """Sums over the uses of one matrix, taking a row's errors to be in proportion to its weights."""

    def __init__(self, source: WeightSource) -> None:
        self._source = source
        self._row_powers: np.ndarray | None = None
        self._by_column: np.ndarray | float = 0.0
        self._by_token: list[np.ndarray] = []

    def add(self, use: Use, tokens: int) -> None:
        assert use.gradient is not None
        if self._row_powers is None:
            means = [np.square(rows).mean(axis=1) for rows in self._source.blocks(use.spec)]
            self._row_powers = np.concatenate(means).reshape(use.spec.experts, -1)
        squares, powers = np.square(use.gradient), self._row_powers
        if use.inputs.ndim == 1:
            by_row = powers[0, use.inputs]
            self._by_column += by_row.astype(np.float64) @ squares
        else:
            own = powers[0] if use.experts is None else powers[use.experts]
            by_row = np.vecdot(squares, own)
            self._by_column += by_row.astype(np.float64) @ np.square(use.inputs)
        self._by_token.append(by_row.reshape(tokens, -1).sum(axis=1, dtype=np.float64))

    def result(self, windows: int) -> Sensitivity:
        by_position = np.concatenate(self._by_token).reshape(windows, -1).sum(axis=0)
        # Rounding spares the few columns that cost the most, so a plain sum would make too much of them.
        roots = np.sqrt(self._by_column)
        divergence = roots.sum() * roots.mean() / (windows * len(by_position)) / 2
        first_token = by_position[0] / (by_position[1:].mean() or np.inf)
        return Sensitivity(float(divergence), max(1.0, float(first_token)))
