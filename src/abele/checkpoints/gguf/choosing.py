"""Choosing among the GGUF files of a folder or of a repository on the hub."""

from collections.abc import Iterable
from pathlib import PurePosixPath

from abele.errors import AbeleError
from abele.weights.gguf.container import part_names

_USUAL = "Q4_K_M"


def chosen_parts(files: Iterable[str], wanted: str | None, where: str) -> list[str]:
    """The parts of the file that has the name or type `wanted`; by default the only one, or Q4_K_M."""
    # A file named mmproj holds a vision tower.
    models = sorted(
        {part_names(f)[0] for f in files if f.lower().endswith(".gguf") and "mmproj" not in f.lower()}
    )
    if wanted and wanted.lower().endswith(".gguf"):
        found = [name for name in models if name == part_names(wanted)[0]]
    else:
        kind = (wanted or _USUAL).upper()
        found = [
            name for name in models if kind in PurePosixPath(name).name.upper().replace(".", "-").split("-")
        ]
    found = models if wanted is None and len(models) == 1 else found
    if len(found) != 1:
        listed = ", ".join(found or models) or "none"
        raise AbeleError(
            f"{where} has {len(found)} GGUF files for {wanted or _USUAL}. Name one of: {listed}."
        )
    return part_names(found[0])
