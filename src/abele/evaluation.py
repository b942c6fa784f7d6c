"""Judging a model on a text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from abele._progress import Progress
from abele.errors import AbeleError
from abele.network.network import Network
from abele.network.programs import Function
from abele.network.stages import Stages
from abele.text.tokenizer import Tokenizer
from abele.text.windows import cut_windows
from popxl import Tensor
from popxl.extend import require_memory


@dataclass(frozen=True)
class Evaluation:
    """A model's mean next-token `loss`, in nats, on `windows` of `context` tokens, and its size.

    The other fields are None unless it was compared with a reference.

    Attributes:
        kl_divergence: The mean KL divergence of its predictions from the reference's, in nats.
        kl_divergence_p99: The 99th percentile of that over the tokens.
        top_token_agreement: The share of the tokens after which both find the same token likeliest.
        unquantised: The reference's own evaluation.
    """

    perplexity: float
    loss: float
    windows: int
    context: int
    weight_bytes: int
    bits_per_weight: float
    kl_divergence: float | None = None
    kl_divergence_p99: float | None = None
    top_token_agreement: float | None = None
    unquantised: "Evaluation | None" = None


class WindowPass:
    """The logits of a whole sequence, from one pass that is compiled for its length."""

    def __init__(self, network: Network, progress: Progress) -> None:
        self.network, self._progress = replace(network, replicas=1), progress
        self._last: tuple[int, Function] | None = None

    def __call__(self, tokens: Sequence[int] | np.ndarray) -> np.ndarray:
        window, last = np.asarray(tokens, np.int32), self._last
        if last is None or last[0] != len(window):
            count = len(window)
            require_memory(4 * count * self.network.architecture.vocabulary, f"A pass over {count:,} tokens")
            self._progress("Compiling", None)
            self._last = last = count, Function(self._build, [window], self.network.int8_activations)
        return last[1](window)[0]

    def _build(self, tokens: Tensor) -> list[Tensor]:
        stages = Stages(self.network, self.network.variables())
        positions = stages.window(tokens.shape[0])
        return [stages.head(stages.blocks(stages.embed(tokens, positions), positions))]


def evaluate(
    logits_of: WindowPass,
    tokenizer: Tokenizer,
    text: str,
    context: int | None,
    windows: int | None,
    progress: Progress,
    reference: WindowPass | None = None,
) -> Evaluation:
    """As `Model.evaluate`."""
    architecture = logits_of.network.architecture
    cut = cut_windows(text, tokenizer, architecture.window_length(context), windows)
    architecture.check_tokens([cut.max()], "text")
    if reference:
        other = reference.network.architecture
        if other.vocabulary != architecture.vocabulary:
            raise AbeleError(
                f"A model of {architecture.vocabulary} tokens cannot be compared with one of "
                f"{other.vocabulary}."
            )
        other.window_length(cut.shape[1])
    losses, reference_losses, divergence = [], [], Divergence()
    for done, window in enumerate(cut, 1):
        following = np.arange(len(window) - 1), window[1:]
        ours = log_softmax(logits_of(window)[:-1])
        losses.append(-ours[following])
        if reference:
            theirs = log_softmax(reference(window)[:-1])
            reference_losses.append(-theirs[following])
            divergence.add(theirs, ours)
        progress("Evaluating", done / len(cut))
    result = _summary(logits_of.network, losses)
    if reference is None:
        return result
    return replace(
        result,
        kl_divergence=divergence.mean,
        kl_divergence_p99=divergence.p99,
        top_token_agreement=divergence.agreement,
        unquantised=_summary(reference.network, reference_losses),
    )


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """That of each row, in place."""
    for row in logits:
        row -= row.max()
        row -= np.log(np.exp(row).sum())
    return logits


class Divergence:
    """How far a model's predictions are from a reference's, over all the tokens that have been added."""

    def __init__(self) -> None:
        self._divergences: list[float] = []
        self._agreements: list[bool] = []

    def add(self, reference: np.ndarray, model: np.ndarray) -> None:
        """Take the log-probabilities `(tokens, vocabulary)` that each gives."""
        for theirs, ours in zip(reference, model, strict=True):
            # Rounding can take a divergence of nearly nothing below zero.
            self._divergences.append(max(float(np.exp(theirs) @ (theirs - ours)), 0.0))
            self._agreements.append(theirs.argmax() == ours.argmax())

    @property
    def mean(self) -> float:
        return float(np.mean(self._divergences))

    @property
    def p99(self) -> float:
        return float(np.percentile(self._divergences, 99))

    @property
    def agreement(self) -> float:
        return float(np.mean(self._agreements))


def _summary(network: Network, losses: Sequence[np.ndarray]) -> Evaluation:
    loss, size = np.mean(losses, dtype=np.float64), network.weight_bytes
    if not np.isfinite(loss):
        raise AbeleError("The model's loss is NaN or infinite. Its weights may be damaged.")
    bits = 8 * size / network.architecture.weight_count
    return Evaluation(float(np.exp(loss)), float(loss), len(losses), len(losses[0]) + 1, size, bits)
