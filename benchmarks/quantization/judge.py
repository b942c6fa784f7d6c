"""One evaluator for every file: its weights in float32, a layer at a time, on prose, code and chat."""

import inspect
import json
import shlex
import textwrap
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from abele.checkpoints.checkpoint import Checkpoint
from abele.evaluation import Divergence, log_softmax
from abele.quantization.passes import EMBED, HEAD, Passes
from abele.weights.source import WeightSource

DOMAINS = "prose", "code", "chat"
_CONTEXT = 512


class Judge:
    """Compares weights with those of `model`, on so many `windows` of each domain. `kept` caches its side."""

    def __init__(self, model: Checkpoint, prose: str, windows: int, kept: Path) -> None:
        self._model, tokenizer = model, model.tokenizer
        chats = json.loads(Path(__file__).with_name("chats.json").read_bytes())
        texts = (
            tokenizer.encode(prose),
            tokenizer.encode(inspect.getsource(shlex.shlex.read_token) + inspect.getsource(textwrap)),
            [t for chat in chats for t in tokenizer.encode_rendered(tokenizer.render_chat(chat, ask=False))],
        )
        # Each text is cut into equal parts, and a window starts each.
        self._windows = [
            (domain, part[:_CONTEXT])
            for domain, tokens in zip(DOMAINS, texts, strict=True)
            for part in np.array_split(np.int32(tokens), windows)
        ]
        if not kept.exists():
            np.savez(kept, *self._predictions(model.weights))
        self._reference = np.load(kept)

    def __call__(self, weights: WeightSource) -> dict[str, float]:
        """The mean KL divergence on each domain, and the figures for all together."""
        by_domain, together = {domain: Divergence() for domain in DOMAINS}, Divergence()
        found = zip(self._windows, self._reference.values(), self._predictions(weights), strict=True)
        for (domain, _), theirs, ours in found:
            by_domain[domain].add(theirs, ours)
            together.add(theirs, ours)
        means = {domain: divergence.mean for domain, divergence in by_domain.items()}
        return means | {"mean": together.mean, "p99": together.p99, "agreement": together.agreement}

    def _predictions(self, weights: WeightSource) -> Iterator[np.ndarray]:
        passes, states = Passes(self._model.architecture, weights), [tokens for _, tokens in self._windows]
        for stage in (EMBED, *range(self._model.architecture.layers)):
            states = [passes.forward(stage, x) for x in states]
        return (log_softmax(passes.forward(HEAD, x)) for x in states)
