"""Telling whether an adapter is given the model that it was made for.

A model is recognised by a sketch of its weights rather than by its name, so that a copy that was moved,
or quantised in any way, still counts as the same model.
"""

import json
import os
import warnings
from pathlib import Path

import numpy as np

from abele.checkpoints.checkpoint import Checkpoint
from abele.checkpoints.folder import open_folder
from abele.checkpoints.names import at_revision, local_path, split_revision
from abele.errors import AbeleError
from abele.weights.spec import Kind

WEIGHTS = "adapter_model.safetensors"
# The entry of that file's metadata.
SKETCH = "abele_base_sketch"
_WEIGHTS_OF_A_KIND, _VALUES = 6, 64
# Vectors are never quantised, but some formats round them to 16 bits. Even 3-bit matrices stay far closer
# to their originals than unrelated ones are, whose relative distance is about 1.4.
_TOLERANCES = {Kind.VECTOR: 0.005, Kind.PROJECTION: 0.7}


def sketch_of(model: Checkpoint) -> str:
    """JSON with the first values of a few weights from all depths of the model."""
    sketch = {}
    for kind in _TOLERANCES:
        specs = sorted(
            (s for s in model.architecture.weights.values() if s.kind is kind), key=lambda s: s.name
        )
        for spec in specs[:: -(-len(specs) // _WEIGHTS_OF_A_KIND)]:
            sketch[spec.name] = [float(f"{value:.5g}") for value in _first_values(model, spec.name)]
    return json.dumps(sketch)


def default_base(folder: Path, base: str | None, revision: str | None) -> str:
    """The model to load for the adapter in `folder` when the user names none."""
    if not base:
        raise AbeleError(f"The adapter in {folder} does not say which model it was made for. Name the model.")
    if os.path.isabs(base) and not local_path(base):
        raise AbeleError(f"The adapter in {folder} was made for {base}, which is not there. Name the model.")
    return base if local_path(base) else at_revision(base, revision or None)


def check_base(folder: Path, base: str | None, sketch: str | None, model: Checkpoint) -> None:
    """Require that `model` is the `base` that the adapter in `folder` names, if it names one."""
    if not base or (sketch is None and _has_name(model, base)):
        return
    sketch = sketch or _sketch_by_name(base)
    if sketch is None:
        names = (Path(split_revision(name)[0]).name.casefold() for name in (model.name, model.original))
        if not any(Path(base).name.casefold() in name for name in names):
            warnings.warn(
                f"The adapter in {folder} was made for {base}, which is not on this machine, so it cannot be "
                f"checked that {model.name} is the same model.",
                stacklevel=2,
            )
    elif not _matches(model, sketch, folder):
        raise AbeleError(
            f"The adapter in {folder} was made for {base}, and {model.name} is another model. Name no "
            "model, to use the adapter's own. To apply it here anyway, remove base_model_name_or_path "
            "from its settings."
        )


def _has_name(model: Checkpoint, base: str) -> bool:
    path = local_path(base)
    names = {split_revision(name)[0] for name in (model.name, model.original)}
    return os.path.realpath(path) in map(os.path.realpath, names) if path else base in names


def _sketch_by_name(base: str) -> str | None:
    """That of a model on this machine. Nothing is downloaded for it."""
    from huggingface_hub import errors, snapshot_download

    try:
        folder = local_path(base) or Path(snapshot_download(base, local_files_only=True))
        return sketch_of(open_folder(folder, base))
    except (AbeleError, OSError, errors.HFValidationError):
        return None


def _matches(model: Checkpoint, sketch: str, folder: Path) -> bool:
    weights = model.architecture.weights
    try:
        expected = {name: np.array(values, np.float64) for name, values in json.loads(sketch).items()}
    except (ValueError, TypeError, AttributeError) as error:
        raise AbeleError(f"{SKETCH} in {folder / WEIGHTS} is damaged: {error}.") from error
    if not expected.keys() <= weights.keys():
        return False
    for kind, tolerance in _TOLERANCES.items():
        names = [name for name in expected if weights[name].kind is kind]
        found = np.hstack([[], *(_first_values(model, name) for name in names)])
        wanted = np.hstack([[], *(expected[name].ravel() for name in names)])
        if found.shape != wanted.shape or np.linalg.norm(found - wanted) > tolerance * np.linalg.norm(wanted):
            return False
    return True


def _first_values(model: Checkpoint, name: str) -> np.ndarray:
    spec = model.architecture.weights[name]
    return (model.weights.rows(spec, 0, 1)[0] if spec.is_matrix else model.weights.vector(spec))[:_VALUES]
