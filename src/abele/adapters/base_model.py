"""Telling whether an adapter is given the model that it was made for."""

import os
import re
import warnings
from pathlib import Path

from abele._progress import silent
from abele.adapters.sketch import Sketch
from abele.checkpoints.checkpoint import Checkpoint
from abele.checkpoints.folder import open_folder
from abele.checkpoints.names import at_revision, local_path, split_revision
from abele.checkpoints.opening import open_checkpoint
from abele.errors import AbeleError

# What the name of a copy adds to a model's: its format, and all that follows.
_COPY = re.compile(r"(:|[-_.](gguf|gptq|awq|mlx|bnb|unsloth|b?f16|\d-?bit|int\d|w\da\d|i?q\d)).*")


def default_base(folder: Path, base: str | None, revision: str | None) -> str:
    """The model to load for the adapter in `folder` when the user names none."""
    if not base:
        raise AbeleError(f"The adapter in {folder} does not say which model it was made for. Name the model.")
    if os.path.isabs(base) and not local_path(base):
        raise AbeleError(f"The adapter in {folder} was made for {base}, which is not there. Name the model.")
    return base if local_path(base) else at_revision(base, revision or None)


def best_sketch(model: Checkpoint) -> Sketch:
    """That of the float weights that `model` was quantised from if they are at hand, or else its own."""
    own = Sketch.of(model)
    original = None if own.is_exact else _sketch_by_name(model.original)
    return original if original and original.is_exact and original.matches(own) else own


def check_base(
    folder: Path, base: str, revision: str | None, sketch: Sketch | None, model: Checkpoint
) -> None:
    """Require that `model` is the `base` of the adapter in `folder`, which may have its `sketch`."""
    sketch = sketch or _sketch_by_name(f"{base}@{revision}" if revision and not local_path(base) else base)
    if sketch:
        is_same = sketch.matches(best_sketch(model))
    else:
        is_same = _stem(base) in (_stem(model.name), _stem(model.original))
        # A path says little about what it holds, and an adapter must outlive a move of its base.
        if not is_same and (os.path.isabs(base) or os.path.isabs(model.original)):
            message = f"The adapter in {folder} was made for {base}, which is not on this machine"
            warnings.warn(f"{message}, so it cannot be checked that {model.name} is the same.", stacklevel=2)
            return
    if not is_same:
        raise AbeleError(
            f"The adapter in {folder} was made for {base}, and {model.name} is another model. Name no "
            "model, to use the adapter's own. To apply it here anyway, remove base_model_name_or_path "
            "from its settings."
        )


def _stem(name: str) -> str:
    return _COPY.sub("", Path(split_revision(name)[0]).name.casefold())


def _sketch_by_name(name: str) -> Sketch | None:
    """That of a model on this machine. Nothing is downloaded for it."""
    try:
        if local_path(name):
            return Sketch.of(open_checkpoint(name, silent))
        # Importing the hub's client takes longer than opening a cached model.
        from abele.checkpoints.hub import already_downloaded

        folder = already_downloaded(*split_revision(name))
        return Sketch.of(open_folder(folder, name)) if folder else None
    except AbeleError:
        return None
