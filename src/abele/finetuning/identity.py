"""What a run records of its model, so that it is never resumed on another."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from abele._progress import silent
from abele.checkpoints.checkpoint import Checkpoint
from abele.checkpoints.names import local_path
from abele.checkpoints.opening import open_checkpoint
from abele.weights.formats import Float32, Format, Int4, Int8
from abele.weights.matrix import Band, arrays_in
from abele.weights.spec import Kind, WeightSpec

WEIGHTS, SETTINGS = "model_weights_sha256", "model_settings_sha256"
# What saving a model again may change, and no training step depends on.
_RECORDS = ("transformers_version", "_name_or_path", "dtype", "torch_dtype", "use_cache", "architectures")


def identity_of(model: Checkpoint) -> dict[str, str]:
    """Digests of the model that the user named, rather than of a quantised copy, which may be made again."""
    settings = {key: value for key, value in model.architecture.config.values.items() if key not in _RECORDS}
    # A name on the hub has its commit.
    digest = hashlib.sha256(b"" if local_path(model.name) else model.name.encode())
    if local_path(model.name):
        named = open_checkpoint(model.name, silent)
        for _, spec in sorted(named.architecture.weights.items()):
            for block in named.weights.blocks(spec) if spec.is_matrix else [named.weights.vector(spec)]:
                digest.update(np.ascontiguousarray(block).data)
    return {
        WEIGHTS: digest.hexdigest(),
        SETTINGS: hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest(),
    }


def upgrader(
    model: Checkpoint, current: Mapping[str, Any]
) -> Callable[[Mapping[str, Any]], Mapping[str, Any]]:
    """From the settings in version 1 of the state, to those that it would have now if `model` is its own."""

    def upgraded(old: Mapping[str, Any]) -> Mapping[str, Any]:
        is_same = old.get(WEIGHTS) == _version_1_digest(open_checkpoint(model.name, silent))
        return {**old, WEIGHTS: is_same and current[WEIGHTS], SETTINGS: current[SETTINGS]}

    return upgraded


def _version_1_digest(model: Checkpoint) -> str:
    """That of the quantised arrays, by role and then by layer. A float model was rounded to min/max."""
    by_name: dict[str, list[np.ndarray]] = defaultdict(list)
    for spec in sorted(model.architecture.weights.values(), key=lambda spec: spec.layer or 0):
        name = spec.role if spec.layer is None else f"layers.{spec.role}"
        if not spec.is_matrix:
            by_name[name].append(model.weights.vector(spec))
            continue
        for bands in _version_1_bands(model, spec):
            for part, array in arrays_in(bands).items():
                by_name[f"{name}.{part}"].append(array)
    digest = hashlib.sha256()
    for name in sorted(by_name):
        for array in by_name[name]:
            digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _version_1_bands(model: Checkpoint, spec: WeightSpec) -> Iterable[list[Band]]:
    if model.weights.is_quantised:
        return [model.weights.bands(spec)]
    kind, sizes = (Int8, (32, 16, 8, 4)) if spec.kind is Kind.TABLE else (Int4, (64, 32, 16, 8, 4))
    stored_as: Format = next((kind(size) for size in sizes if spec.shape[1] % size == 0), Float32())
    return ([Band.encode(stored_as, block)] for block in model.weights.blocks(spec))
