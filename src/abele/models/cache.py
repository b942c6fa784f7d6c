"""Where the quantised form of a float model is kept. An entry can always be made again."""

import hashlib
import re
import shutil
from pathlib import Path

from abele._files import cache_folder
from abele.errors import AbeleError
from abele.models.conversion import Conversion
from abele.quantization import saved


def entry_for(name: str, folder: Path | None) -> Path:
    """The place for the model in `folder` as its files now are, or with no folder for `name` on the hub."""
    label = re.sub(r"[^\w.-]+", "-", (folder or Path(name)).absolute().name, flags=re.ASCII)[:64]
    versions = cache_folder() / "models" / f"{label}-{_digest(folder.resolve() if folder else name)}"
    return versions / _digest(saved.VERSION, Conversion.METHOD, folder and _listing(folder))


def fill(entry: Path, conversion: Conversion) -> None:
    """Make an entry, and drop those for the model's earlier files."""
    try:
        conversion.save(entry)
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


def drop(entry: Path) -> None:
    shutil.rmtree(entry, ignore_errors=True)


def _listing(folder: Path) -> list[tuple[str, int, int]]:
    files = sorted(path for path in folder.iterdir() if path.is_file())
    return [(path.name, path.stat().st_size, path.stat().st_ctime_ns) for path in files]


def _digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:12]
