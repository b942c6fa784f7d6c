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
    """A model's mean next-token `loss`, in nats, on `windows` of `context` tokens, and its size."""

    perplexity: float
    loss: float
    windows: int
    context: int
    weight_bytes: int
    bits_per_weight: float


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
) -> Evaluation:
    """As `Model.evaluate`."""
    architecture, losses = logits_of.network.architecture, []
    cut = cut_windows(text, tokenizer, architecture.window_length(context), windows)
    architecture.check_tokens([cut.max()], "text")
    for done, window in enumerate(cut, 1):
        logits = logits_of(window)[:-1]
        logits -= logits.max(axis=1, keepdims=True)
        right = logits[np.arange(len(logits)), window[1:]]
        losses.append(np.log(np.exp(logits, out=logits).sum(axis=1)) - right)
        progress("Evaluating", done / len(cut))
    loss, size = np.mean(losses, dtype=np.float64), logits_of.network.weight_bytes
    if not np.isfinite(loss):
        raise AbeleError("The model's loss is NaN or infinite. Its weights may be damaged.")
    count, length = cut.shape
    return Evaluation(
        float(np.exp(loss)), float(loss), count, length, size, 8 * size / architecture.weight_count
    )
