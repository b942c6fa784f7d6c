"""Replacing the files of a checkpoint so that, whenever the process dies, they are all old or all new.

A new directory is written under a hidden name and renamed. One that exists may hold other things,
or be a mount point, so it stays: the new files are written to `.partial` inside it, and renaming
that to `.committed` is the moment of the save. They are then moved into place one by one, and
until that is finished `list_files` reads through `.committed`.
"""

import json
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from popxl_addons.durable import publish, sync

MODEL = "model"
SESSION_INFO = "session_info.json"
DATALOADER = "dataloader.bin"
MAPPED_INDEX = "mapped_variables.json"

_PARTIAL = ".partial"
_COMMITTED = ".committed"
_NEW_FILES = "files"
_JOURNAL = "journal.json"
_JOURNAL_VERSION = 1


class NoCheckpointError(FileNotFoundError, ValueError):
    """It is also the `ValueError` that programs expect when every name is missing."""


def require_files(directory: Path) -> dict[str, Path]:
    """As `list_files`, for a directory that must hold a checkpoint."""
    files = list_files(directory)
    if not any(name == SESSION_INFO or name.endswith((".npz", ".npy")) for name in files):
        reason = f"it has no {SESSION_INFO} or {MODEL}/*.npz" if directory.exists() else "it does not exist"
        raise NoCheckpointError(f"There is no checkpoint at {directory}: {reason}.")
    return files


def identities(root: Path) -> dict[str, tuple[int, int]]:
    """For each file under `root`, by its relative path, what a move keeps and a rewrite changes."""
    found = ((path, path.lstat()) for path in root.rglob("*") if path.is_symlink() or not path.is_dir())
    return {path.relative_to(root).as_posix(): (stat.st_size, stat.st_mtime_ns) for path, stat in found}


def list_files(directory: Path) -> dict[str, Path]:
    """Where each file of the checkpoint is, by its path in the layout. Nothing is changed."""
    removed = _removed_names(directory)
    in_place = {name: path for name, path in _layout_files(directory).items() if name not in removed}
    return in_place | _layout_files(directory / _COMMITTED / _NEW_FILES)


@contextmanager
def replacing(directory: Path, old: Collection[Path]) -> Iterator[Path]:
    """Yield an empty folder, whose files become the checkpoint, durably, if the block ends without error.

    Those of the `old` files that the new checkpoint lacks are removed.
    """
    if not directory.exists():
        _make_directory(directory.parent)
        with _staged(_hidden_sibling(directory), directory) as partial:
            yield partial
        return

    for name in (MODEL, _COMMITTED, f"{_COMMITTED}/{_NEW_FILES}"):
        if (directory / name).is_symlink():
            raise ValueError(f"{directory / name} is a link, and a save does not write outside {directory}.")
    _finish_replacing(directory)
    with _staged(directory / _PARTIAL, directory / _COMMITTED) as partial:
        (partial / _NEW_FILES).mkdir()
        yield partial / _NEW_FILES
        _check_movable(partial / _NEW_FILES, directory)
        new = _layout_files(partial / _NEW_FILES)
        removed = [name for name, path in _layout_files(directory).items() if name not in new and path in old]
        (partial / _JOURNAL).write_text(json.dumps({"version": _JOURNAL_VERSION, "removed": removed}))
    _finish_replacing(directory)


def delete_directory(directory: Path) -> None:
    """Delete a directory and all that it holds, so that no part of it is ever left under its name."""
    hidden = _hidden_sibling(directory)
    _discard(hidden)
    directory.rename(hidden)
    _discard(hidden)


def delete_files(directory: Path, files: Collection[Path]) -> None:
    """Delete the `files` of a checkpoint, and the folders of it that this leaves empty."""
    with replacing(directory, files):
        pass
    # A dataloader may have written more than the layout has.
    for file in files:
        file.unlink(missing_ok=True)
    folders = {folder for file in files for folder in file.parents if folder.is_relative_to(directory)}
    for folder in sorted(folders | {directory / MODEL}, reverse=True):
        with suppress(OSError):
            folder.rmdir()


def _layout_files(root: Path) -> dict[str, Path]:
    patterns = (f"{MODEL}/*", SESSION_INFO, DATALOADER, MAPPED_INDEX)
    found = (path for pattern in patterns for path in sorted(root.glob(pattern)) if not path.is_dir())
    # macOS leaves a hidden `._NAME` beside each file that it copies, and no variable's name has that form.
    return {path.relative_to(root).as_posix(): path for path in found if not path.name.startswith("._")}


def _removed_names(directory: Path) -> set[str]:
    """The old files that an unfinished save has yet to remove. They are only ever compared with names."""
    path = directory / _COMMITTED / _JOURNAL
    if not path.parent.exists():
        return set()
    try:
        journal = json.loads(path.read_bytes())
        if journal["version"] == _JOURNAL_VERSION:
            return set(journal["removed"])
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path}, the record of an interrupted save, is damaged: {error!r}") from error
    raise ValueError(f"{path} has version {journal['version']}, which needs a later release of Abele.")


def _check_movable(source: Path, directory: Path) -> None:
    """Refuse, while that is still possible, what would stop a committed save from ever finishing."""
    for path in source.rglob("*"):
        target = directory / path.relative_to(source)
        if target.exists() and target.is_dir() != path.is_dir():
            raise FileExistsError(f"{target} is in the way of the checkpoint.")


def _finish_replacing(directory: Path) -> None:
    """Move a committed save into place. It may be interrupted and run again any number of times."""
    committed = directory / _COMMITTED
    if not committed.exists():
        return
    old = _layout_files(directory)
    for name in _removed_names(directory) & old.keys():
        old[name].unlink()
    folders = [directory]
    for path in sorted((committed / _NEW_FILES).rglob("*")):
        target = directory / path.relative_to(committed / _NEW_FILES)
        if path.is_dir() and not path.is_symlink():
            if target.is_symlink():
                target.unlink()
            target.mkdir(exist_ok=True)
            folders.append(target)
        else:
            path.replace(target)
    for folder in folders:
        sync(folder)
    _discard(directory / _PARTIAL)
    committed.rename(directory / _PARTIAL)
    _discard(directory / _PARTIAL)


@contextmanager
def _staged(partial: Path, final: Path) -> Iterator[Path]:
    """Yield an empty `partial`, and rename it to `final` once all that it holds is on the disk."""
    _discard(partial)
    partial.mkdir()
    try:
        yield partial
        publish(partial, final)
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        raise


def _hidden_sibling(directory: Path) -> Path:
    return directory.with_name(f".{directory.name}{_PARTIAL}")


def _make_directory(directory: Path) -> None:
    if not directory.exists():
        _make_directory(directory.parent)
        directory.mkdir(exist_ok=True)
        sync(directory.parent)


def _discard(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)
