"""Where the quantised form of a float model is kept. An entry can always be made again."""

import contextlib
import glob
import hashlib
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from abele._files import cache_folder
from abele.checkpoints.checkpoint import Checkpoint
from abele.checkpoints.folder import open_folder
from abele.config import Config
from abele.errors import AbeleError
from abele.weights import saved


def entry_for(name: str, folder: Path | None, recipe: str) -> Path:
    """The place for the model in `folder` as its files now are, or with no folder for `name` on the hub."""
    return _versions(name, folder) / _digest(saved.VERSION, recipe, folder and _listing(folder))


def commit_of(name: str) -> str | None:
    """The "NAME@COMMIT" that the cached copy of a model on the hub was made from, if there is one."""
    for entry in _versions(name, None).glob("[!.]*"):
        with contextlib.suppress(AbeleError):
            return source_of(entry)
    return None


def _versions(name: str, folder: Path | None) -> Path:
    label = re.sub(r"[^\w.-]+", "-", (folder or Path(name)).absolute().name, flags=re.ASCII)[:64]
    return cache_folder() / "models" / f"{label}-{_digest(folder.resolve() if folder else name)}"


def opened(entry: Path) -> Checkpoint | None:
    """The model in an entry, under the name of the float one. An entry that is damaged is dropped."""
    if not os.path.exists(entry):
        return None
    try:
        saved.check_copies(entry)
        return open_folder(entry, source_of(entry), bits=4)
    except AbeleError:
        drop(entry)
        return None


def source_of(entry: Path) -> str:
    """The name of the float model that an entry was made from. For one on the hub, that has its commit."""
    return Config.read(entry / saved.MANIFEST).get("source", str)


def fill(entry: Path, save: Callable[[Path], None]) -> Checkpoint:
    """Make an entry with `save`, and drop those for the model's earlier files."""
    try:
        save(entry)
    except OSError as error:
        # Another process may have finished the same work first.
        if not saved.is_saved(entry):
            raise AbeleError(
                f"Cannot keep the quantised model in {entry}: {error}. "
                "ABELE_CACHE_DIR can name another folder."
            ) from error
    for outdated in entry.parent.glob("[!.]*"):
        if outdated != entry:
            drop(outdated)
    return open_folder(entry, source_of(entry), bits=4)


def drop(entry: Path) -> None:
    shutil.rmtree(entry, ignore_errors=True)


def _listing(folder: Path) -> list[tuple[str, int, int]]:
    # The parts of a split GGUF file differ only in their numbers.
    parts = glob.escape(re.sub(r"-\d+-of-\d+\.gguf$", "", folder.name)) + "-*-of-*.gguf"
    found = (
        [*folder.glob("*"), *folder.glob("*/*.jinja")]
        if folder.is_dir()
        else [folder, *folder.parent.glob(parts)]
    )
    files = sorted(path for path in found if path.is_file())
    return [(path.name, path.stat().st_size, path.stat().st_ctime_ns) for path in files]


def _digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:12]
