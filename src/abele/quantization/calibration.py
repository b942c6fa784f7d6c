"""Rounding each stage of a model in turn, to suit what a text gives its matrices."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from abele.checkpoints.checkpoint import Checkpoint
from abele.quantization.hessian import Hessian, Moments
from abele.quantization.passes import EMBED, HEAD, Passes, Stage, Use
from abele.quantization.rounding import round_matrix
from abele.quantization.sensitivity import Sensitivity
from abele.quantization.storing import naming
from abele.weights.formats import Format, Parts, Quantized
from abele.weights.spec import WeightSpec

# How many weights are rounded at once, and how many of their rows are sampled to report the error.
_WEIGHTS_AT_ONCE, _SAMPLED_ROWS = 2**22, 32


class Calibration:
    """The float model's hidden states for `windows` of tokens, which pass through the stages in order."""

    def __init__(
        self,
        model: Checkpoint,
        passes: Passes,
        windows: Sequence[np.ndarray],
        sensitivities: Mapping[str, Sensitivity],
    ) -> None:
        self._model, self._passes, self._sensitivities = model, passes, sensitivities
        self._states = [passes.forward(EMBED, window) for window in windows]
        self._next = 0

    def rounded(
        self, layer: int | None, formats: Mapping[str, Format]
    ) -> Iterator[tuple[WeightSpec, Parts, float]]:
        """The matrices of a block, or last for None the tables, with the relative errors of their outputs."""
        architecture = self._model.architecture
        for skipped in range(self._next, architecture.layers if layer is None else layer):
            for index, x in enumerate(self._states):
                self._states[index] = self._passes.forward(skipped, x)
        self._next = architecture.layers if layer is None else layer + 1
        moments = self._moments(HEAD if layer is None else layer)
        for spec in architecture.weights_of(layer).values():
            if not spec.is_matrix:
                continue
            if isinstance(stored_as := formats[spec.name], Quantized):
                with naming(spec):
                    yield spec, *self._round(spec, stored_as, moments.pop(spec.name, None))
            else:
                yield spec, stored_as.encode(self._model.weights.floats(spec)), 0.0

    def _moments(self, stage: Stage) -> dict[str, list[Moments]]:
        """Those of each expert of each matrix that the stage multiplies by."""
        found: dict[str, list[Moments]] = {}
        for index, x in enumerate(self._states):
            self._states[index], uses = self._passes.observe(stage, x)
            for use in uses:
                if use.spec.name not in found:
                    found[use.spec.name] = [Moments(use.spec.shape[1]) for _ in range(use.spec.experts)]
                self._add(found[use.spec.name], use, len(x))
        self._passes.release()
        return found

    def _add(self, moments: Sequence[Moments], use: Use, tokens: int) -> None:
        is_first = np.arange(len(use.inputs)) < len(use.inputs) // tokens
        weight = math.sqrt(self._sensitivities[use.spec.name].first_token)
        for expert, own in enumerate(moments):
            is_own = True if use.experts is None else use.experts == expert
            own.add(weight * use.inputs[is_own & is_first], is_typical=False)
            own.add(use.inputs[is_own & ~is_first])

    def _round(self, spec: WeightSpec, grid: Quantized, moments: list[Moments] | None) -> tuple[Parts, float]:
        (rows, columns), pieces, lost, total = spec.shape, [], 0.0, 0.0
        height, step = rows // spec.experts, 64 * max(4, _WEIGHTS_AT_ONCE // (64 * columns))
        for first in range(0, rows, height):
            hessian = moments.pop(0).hessian(grid.group_size) if moments else Hessian.identity(columns)
            for start in range(first, first + height, step):
                weights = self._model.weights.rows(spec, start, min(start + step, first + height))
                codes, errors = round_matrix(weights, grid, hessian)
                pieces.append((grid.pack(codes), weights.shape))
                sample = slice(None, None, max(1, len(weights) // _SAMPLED_ROWS))
                lost += hessian.cost(errors[:, sample])
                total += hessian.cost(weights[sample].T[hessian.order])
        return grid.join_rows(pieces), math.sqrt(lost / total) if total else 0.0
