"""How users name a model: a path, or a name on the hub with an optional "@revision"."""

import os
from pathlib import Path

from abele.errors import AbeleError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTER_CONFIG = "adapter_config.json"


def local_path(name: str) -> Path | None:
    """The file or folder of this name, or None if it can only be a name on the hub."""
    path = Path(os.path.expanduser(name))
    return path if os.path.exists(path) else None


def without_adapter(model: str | os.PathLike[str]) -> str:
    """The name of a model, for work that would ignore an adapter in its folder."""
    name = os.fspath(model)
    if (path := local_path(name)) and os.path.exists(path / ADAPTER_CONFIG):
        raise AbeleError(
            f"{name} holds an adapter. Merge it into its model with `abele export`, and use that."
        )
    return name


def split_revision(name: str) -> tuple[str, str | None]:
    """The name without its revision, and that branch, tag or commit."""
    repository, _, revision = name.partition("@")
    return (name, None) if os.path.isabs(name) or local_path(name) else (repository, revision or None)


def split_file(name: str) -> tuple[str, str | None]:
    """A repository on the hub, and the GGUF file or type of "OWNER/NAME/FILE.gguf" or "OWNER/NAME:Q4_0"."""
    if ":" in name:
        repository, _, wanted = name.partition(":")
        return repository, wanted
    if not name.lower().endswith(".gguf"):
        return name, None
    if name.count("/") < 2 or name.startswith(("/", ".", "~")):
        raise AbeleError(f"There is no file {name}.")
    owner, repository, file = name.split("/", 2)
    return f"{owner}/{repository}", file


def at_revision(model: str | os.PathLike[str], revision: str | None) -> str:
    """The one name for a model at a `revision`."""
    name = os.fspath(model)
    if revision is None:
        return name
    if local_path(name):
        raise AbeleError(f"{name} is on this machine. Only a model on the hub has a revision.")
    if split_revision(name)[1]:
        raise AbeleError(f"{name} already names a revision, so it cannot have {revision!r} too.")
    return f"{name}@{revision}"
