"""What one session has saved, and so what it may replace and delete."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from popxl_addons._checkpoint import contents, directory, mapped


@dataclass(frozen=True)
class _Save:
    files: Mapping[str, tuple[int, int]]
    made_its_directory: bool


class Saves:
    def __init__(self) -> None:
        # The oldest is first.
        self._saves: dict[Path, _Save] = {}
        # The latest checkpoint in which no variable had turned NaN or infinite, and those that always were.
        self._last_good: Path | None = None
        self._never_finite: set[str] = set()

    def replaced_by_save(self, path: Path) -> set[Path]:
        """The files of the checkpoint that is at `path`, without those that the user has put beside them."""
        files = directory.list_files(path)
        if path in self._saves:
            return {path / name for name in files if name in self._saves[path].files}
        names = {
            name for name, file in files.items() if file.suffix == ".npz" and contents.holds_a_variable(file)
        }
        if directory.SESSION_INFO in files:
            names |= {directory.DATALOADER, directory.MAPPED_INDEX}
            # A damaged checkpoint can still be saved over.
            with suppress(ValueError):
                names |= mapped.copied_files(files)
        return {path / name for name in names}

    def check_replaceable(self, path: Path, not_finite: set[str]) -> None:
        """Refuse to overwrite the last good checkpoint with values that have diverged."""
        if path == self._last_good and (diverged := sorted(not_finite - self._never_finite)):
            raise FloatingPointError(
                f"{', '.join(diverged[:3])} turned NaN or infinite, so {path}, the last checkpoint from "
                "before that, was kept as it is. Load it to go on, or save these values to another directory."
            )

    def record(
        self, path: Path, files: Mapping[str, tuple[int, int]], not_finite: set[str], is_new: bool
    ) -> None:
        """`files` have been saved at `path`."""
        earlier = self._saves.pop(path, None)
        self._saves[path] = _Save(files, is_new or bool(earlier and earlier.made_its_directory))
        if self._last_good is None or not_finite <= self._never_finite:
            self._last_good, self._never_finite = path, not_finite

    def record_load(self, path: Path, not_finite: set[str]) -> None:
        """The session goes on from the checkpoint at `path`."""
        self._last_good, self._never_finite = path, not_finite

    def delete_beyond(self, limit: int | None, in_use: Collection[Path]) -> None:
        """Keep the latest `limit` checkpoints, or all for None or 0, and the last good one."""
        for path in list(self._saves)[:-limit] if limit and limit > 0 else ():
            if path != self._last_good:
                _delete(path, self._saves.pop(path), in_use)


def _delete(path: Path, save: _Save, in_use: Collection[Path]) -> None:
    present = directory.identities(path)
    ours = {path / name for name in present if save.files.get(name) == present[name]} - {*in_use}
    folders = {folder for file in ours for folder in file.parents} | {path / directory.MODEL}
    if not ours:
        return
    if save.made_its_directory and {*path.rglob("*")} <= ours | folders:
        directory.delete_directory(path)
    else:
        directory.delete_files(path, ours)
