"""How much each matrix's rounding errors would move the model's predictions.

To second order, errors `E` in a matrix add `mean((g @ E @ x) ** 2) / 2` to the KL divergence, where `x` is a
token's input to it, and `g` the gradient of its output for the log-probability of tokens that the model
draws itself. So one backward pass measures every matrix.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from abele.checkpoints.checkpoint import Checkpoint
from abele.quantization.passes import EMBED, HEAD, Passes, Stage, Use
from abele.quantization.writing import draw
from abele.weights.source import WeightSource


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
    """The sensitivity of each matrix by its name, on `windows` of tokens. `report` is given the part done."""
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
        tallies: dict[str, _Tally] = defaultdict(_Tally)
        for index, x in enumerate(states.pop()):
            if stage == HEAD:
                gradients.append(_gradient_for_drawn_tokens(passes.forward(HEAD, x), rng))
            gradients[index], uses = passes.backward(stage, x, gradients[index])
            for use in uses:
                tallies[use.spec.name].add(use, model.weights, len(x))
        for name, tally in tallies.items():
            own = tally.result(sum(map(len, windows)))
            # A tied embedding was measured as the head too.
            head = found.get(name, own._replace(divergence=0))
            found[name] = head._replace(divergence=head.divergence + own.divergence)
    return found


def _gradient_for_drawn_tokens(logits: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    tokens, chances = draw(logits, rng)
    chances[np.arange(len(tokens)), tokens] -= 1
    return chances


class _Tally:
    """Sums over the uses of one matrix, taking a row's errors to be in proportion to its weights."""

    def __init__(self) -> None:
        self._row_powers: np.ndarray | None = None
        self._by_column: np.ndarray | float = 0.0
        self._first = self._others = 0.0

    def add(self, use: Use, source: WeightSource, tokens: int) -> None:
        assert use.gradient is not None
        if self._row_powers is None:
            powers = [np.einsum("ri,ri->r", rows, rows) / rows.shape[1] for rows in source.blocks(use.spec)]
            self._row_powers = np.concatenate(powers).reshape(use.spec.experts, -1)
        squares, powers = np.square(use.gradient), self._row_powers
        if use.inputs.ndim == 1:
            self._by_column += powers[0, use.inputs].astype(np.float64) @ squares
            return
        by_row = squares @ powers[0] if use.experts is None else (squares * powers[use.experts]).sum(axis=1)
        self._by_column += by_row.astype(np.float64) @ np.square(use.inputs)
        by_token = by_row.reshape(tokens, -1).sum(axis=1, dtype=np.float64)
        self._first += by_token[0]
        self._others += by_token[1:].mean()

    def result(self, tokens: int) -> Sensitivity:
        # Rounding spares the few columns that cost the most, so a plain sum would make too much of them.
        roots = np.sqrt(self._by_column)
        divergence = roots.sum() * roots.mean() / tokens / 2
        return Sensitivity(float(divergence), max(1.0, float(self._first / (self._others or np.inf))))
