"""From the name of a model to its files, as they are."""

import os
from pathlib import Path

from abele._progress import Progress
from abele.checkpoints import cache
from abele.checkpoints.checkpoint import Checkpoint
from abele.checkpoints.folder import open_folder
from abele.checkpoints.names import local_path, split_revision
from abele.errors import AbeleError
from abele.weights import saved


def open_checkpoint(name: str, progress: Progress, bits: int = 0) -> Checkpoint:
    """The model at a path or on the hub. `bits` is as for `architecture_of`."""
    if path := local_path(name):
        if not path.is_dir():
            raise AbeleError(f"{name} is a file. Give the folder that holds config.json and the weights.")
        return open_folder(path, os.path.abspath(path), bits)
    folder = _download(name, progress, bits)
    # The hub's client names a folder after its commit.
    return open_folder(folder, f"{split_revision(name)[0]}@{folder.name}", bits)


def open_float(name: str, progress: Progress, bits: int = 0) -> Checkpoint:
    """A model's float weights. A bare name on the hub means the commit that its quantised copy is of."""
    is_bare = not (local_path(name) or split_revision(name)[1])
    model = open_checkpoint((is_bare and cache.commit_of(name)) or name, progress, bits)
    if model.weights.is_quantised:
        raise AbeleError(f"{name} holds only quantised weights, and this needs the float ones.")
    return model


def original_of(name: str) -> str:
    """The name of the float model that a folder was quantised from, or `name` if it is not quantised."""
    path = local_path(name)
    return cache.source_of(path) if path and saved.is_saved(path) else name


def _download(name: str, progress: Progress, bits: int) -> Path:
    # Importing the hub's client takes longer than opening a cached model.
    from abele.checkpoints.hub import download

    progress("Downloading", None)
    return download(*split_revision(name), bits)
