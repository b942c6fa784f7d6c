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
        name = os.path.abspath(path)
    else:
        repository, revision = split_revision(name)
        path, commit = _download(repository, revision, progress, bits)
        name = f"{repository}@{commit}"
    if path.is_dir() and (any(path.glob("*.safetensors")) or not any(path.glob("*.gguf"))):
        return open_folder(path, name, bits)
    # Only a GGUF file needs the package of that name.
    from abele.checkpoints.gguf.choosing import chosen_parts
    from abele.checkpoints.gguf.opening import open_gguf

    return open_gguf(
        path / chosen_parts(os.listdir(path), None, name)[0] if path.is_dir() else path, name, bits
    )


def open_as_stored(name: str, progress: Progress, bits: int = 0) -> Checkpoint:
    """As `open_checkpoint`, but a bare name on the hub means the commit that its cached copy is of."""
    is_bare = not (local_path(name) or split_revision(name)[1])
    return open_checkpoint((is_bare and cache.commit_of(name)) or name, progress, bits)


def open_float(name: str, progress: Progress, bits: int = 0) -> Checkpoint:
    """`open_as_stored`, for work that needs float weights."""
    model = open_as_stored(name, progress, bits)
    if model.weights.is_quantised:
        raise AbeleError(f"{name} holds only quantised weights, and this needs the float ones.")
    return model


def original_of(name: str) -> str:
    """The name of the float model that Abele quantised a folder from, or else `name`."""
    path = local_path(name)
    return cache.source_of(path) if path and saved.is_saved(path) else name


def _download(name: str, revision: str | None, progress: Progress, bits: int) -> tuple[Path, str]:
    # Importing the hub's client takes longer than opening a cached model.
    from abele.checkpoints.hub import download

    progress("Downloading", None)
    return download(name, revision, bits)
