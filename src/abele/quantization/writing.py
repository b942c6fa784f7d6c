"""Text that a model writes itself, to be calibrated on."""

import contextlib
import gc
import itertools
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from abele._progress import silent
from abele.checkpoints.checkpoint import Checkpoint
from abele.errors import AbeleError
from abele.generation.engine import STEP_ROWS, Clock, Engine, Feed
from abele.generation.kv_cache import KVCache
from abele.generation.page_format import PageFormat
from abele.generation.pages import pages_for
from abele.network.network import Network
from abele.quantization.openings import DOCUMENTS, REQUESTS
from abele.quantization.storing import save_by_rows
from abele.weights.formats import Q4_0, Float32, Packed
from abele.weights.saved import SavedWeights
from abele.weights.spec import Kind
from popxl.extend import require_memory

_DRAFT = {Kind.TABLE: Packed(6, 32), Kind.PROJECTION: Q4_0, Kind.EXPERTS: Q4_0, Kind.ROUTER: Float32()}
# A little under 1, so that a small model's text stays coherent.
_TEMPERATURE = 0.9


def write_text(
    model: Checkpoint, count: int, length: int, scratch: Path, report: Callable[[float], None]
) -> np.ndarray:
    """Int32 `(count, length)`: conversations, prose and code. `report` is given the part done.

    Each token needs every layer, so they come from a draft in the folder `scratch`, rounded to nearest.
    A model too large even for that gives only the openings themselves.
    """
    weights, openings = model.architecture.weights, itertools.cycle(_openings(model, length))
    formats = {name: _DRAFT[spec.kind] for name, spec in weights.items() if spec.is_matrix}
    page_bytes = PageFormat.of(Network(model.architecture, model.weights), 16).nbytes
    pages = min(count, STEP_ROWS) * pages_for(length)
    try:
        size = sum(stored_as.nbytes(*weights[name].shape) for name, stored_as in formats.items())
        require_memory(size + pages * page_bytes, "Writing a text")
    except MemoryError:
        tokens = itertools.islice(itertools.chain.from_iterable(openings), count * length)
        return np.fromiter(tokens, np.int32).reshape(count, length)

    shutil.rmtree(scratch, ignore_errors=True)
    save_by_rows(model, scratch, formats, lambda f, rows: f.encode(rows), {}, lambda done: report(done / 4))
    draft = Network(model.architecture, SavedWeights(scratch, weights), int8_activations=True)
    form = PageFormat.of(draft, None)
    engine = Engine(draft, KVCache(form, pages * form.nbytes, STEP_ROWS), Clock(silent))
    rng, text = np.random.default_rng(0), np.zeros((count, length), np.int32)
    for first in range(0, count, STEP_ROWS):
        batch = text[first : first + STEP_ROWS]
        for position in _continue(engine, list(itertools.islice(openings, len(batch))), batch, rng):
            report((1 + 3 * (first + len(batch) * position / length) / count) / 4)
    # The engine's parts refer to each other, so they would otherwise keep their memory.
    del engine, form, draft
    gc.collect()
    shutil.rmtree(scratch)
    return text


def draw(logits: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A token for each row of `logits`, and the probabilities that it was drawn with."""
    if not np.isfinite(logits).all():
        raise AbeleError("The model's logits are NaN or infinite. Its weights may be damaged.")
    chances = np.exp(logits - logits.max(axis=1, keepdims=True))
    chances /= chances.sum(axis=1, keepdims=True)
    sums = (row.cumsum(dtype=np.float64) for row in chances)
    return np.array([bounds.searchsorted(rng.random() * bounds[-1]) for bounds in sums]), chances


def _openings(model: Checkpoint, length: int) -> list[list[int]]:
    """A request, and two documents, in turn. Each leaves at least half of `length` to the model."""
    tokenizer, found = model.tokenizer, []
    for index, document in enumerate(DOCUMENTS):
        if index % 2 == 0:
            # A template may be for conversations of another form.
            with contextlib.suppress(AbeleError):
                prompt = tokenizer.encode_chat([{"role": "user", "content": REQUESTS[index // 2]}])
                found.append(prompt[:1] + prompt[1:][-(length // 2) :])
        found.append(tokenizer.encode(document, special_tokens=True)[: length // 2])
    known = ([token for token in tokens if token < model.architecture.vocabulary] for tokens in found)
    return [tokens or [0] for tokens in known]


def _continue(
    engine: Engine, openings: Sequence[Sequence[int]], text: np.ndarray, rng: np.random.Generator
) -> Iterator[int]:
    """Fill each row of `text` from its opening, a position at a time. Tokens that end a reply are kept."""
    length = text.shape[1]
    engine.cache.clear()
    slots = [engine.cache.pages.open(engine.kind(length), (), length) for _ in openings]
    for position in range(length):
        if position:
            fed = zip(slots, text[:, position - 1].tolist(), strict=True)
            stepped = engine.step([Feed(slot, [token]) for slot, token in fed if slot])
            text[:, position], _ = draw(np.concatenate([s.logits for s in stepped]) / _TEMPERATURE, rng)
        for row, opening in zip(text, openings, strict=True):
            if position < len(opening):
                row[position] = opening[position]
        yield position
