"""From the name of a model to the model, by way of the cache."""

import hashlib
import os
import re
import shutil
from pathlib import Path

from abele._files import cache_folder
from abele._instances import check_replicas
from abele._progress import Progress, silent
from abele.errors import AbeleError
from abele.models.adapter import AdapterFolder
from abele.models.architecture import Architecture
from abele.models.checkpoint import Checkpoint
from abele.models.config import Config
from abele.models.conversion import Conversion, usual_formats
from abele.models.model import Model
from abele.models.network import Network
from abele.models.registry import architecture_of
from abele.models.tokenizer import Tokenizer
from abele.quantization import saved

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    adapter: str | os.PathLike[str] | None = None,
    quantize: bool = True,
    int8_activations: bool = False,
    replicas: int = 1,
    progress: Progress = silent,
) -> Model:
    """Open a language model from a folder or from the Hugging Face hub.

    Args:
        model: A folder, or else a name on the hub.
        adapter: A folder with a low-rank adapter in PEFT's format, such as `abele.finetune` writes.
        quantize: Run float weights in 4 bits. The result is cached, so that later loads only map it.
        int8_activations: Round the inputs of quantised layers to 8 bits, which is faster.
        replicas: How many parts generation cuts each layer into, over all devices and instances.
        progress: Called with the name of a long stage, and the fraction of it done or None.

    Raises:
        AbeleError: If the model cannot be found, read or run.
    """
    check_replicas(replicas)
    opened = None if adapter is None else AdapterFolder(Path(os.path.expanduser(adapter)))
    if quantize:
        network, tokenizer = open_quantised(os.fspath(model), progress, int8_activations)
    else:
        checkpoint = open_checkpoint(os.fspath(model), progress)
        network, tokenizer = checkpoint.network(), Tokenizer(checkpoint.folder)
    return Model(opened.added_to(network) if opened else network, tokenizer, progress, replicas)


def open_quantised(
    name: str, progress: Progress, int8_activations: bool = False
) -> tuple[Network, Tokenizer]:
    """A model in a folder or on the hub, with 4-bit weights."""
    folder = _quantised(name, progress)
    return _saved_network(folder, int8_activations), Tokenizer(folder)


def open_checkpoint(name: str, progress: Progress) -> Checkpoint:
    """The float weights of a model in a folder or on the hub."""
    folder = _original(name, progress)
    if saved.is_saved(folder):
        raise AbeleError(f"{name} holds only quantised weights, and this needs the float ones.")
    return Checkpoint(folder, _architecture_in(folder))


def original_of(name: str) -> str:
    """The name of the float model that a folder was quantised from, or `name` if it is not quantised."""
    if not saved.is_saved(Path(name)):
        return name
    return Config.read(Path(name) / saved.MANIFEST).get("source", str)


def _saved_network(folder: Path, int8_activations: bool) -> Network:
    architecture, weights = _architecture_in(folder), saved.SavedWeights(folder)
    weights.check(architecture.arrays(weights.formats))
    return Network(architecture, weights.formats, weights.array, int8_activations)


def _architecture_in(folder: Path) -> Architecture:
    return architecture_of(Config.read(folder / "config.json"))


def _original(name: str, progress: Progress) -> Path:
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        return path
    if os.path.exists(path):
        raise AbeleError(f"{name} is a file. Give the folder that holds config.json and the weights.")
    # Importing the hub's client takes longer than opening a cached model.
    from abele.models.hub import download

    progress("Downloading", None)
    return download(name)


def _quantised(name: str, progress: Progress) -> Path:
    """A folder in the saved form for the model, which is made if the cache has none."""
    path = Path(os.path.expanduser(name))
    is_local = os.path.isdir(path)
    if is_local and saved.is_saved(path):
        return path
    label = re.sub(r"[^\w.-]+", "-", path.absolute().name, flags=re.ASCII)[:64]
    versions = cache_folder() / "models" / f"{label}-{_digest(path.resolve() if is_local else name)}"
    target = versions / _digest(saved.VERSION, Conversion.METHOD, _listing(path) if is_local else None)
    if saved.is_saved(target):
        try:
            _saved_network(target, int8_activations=False)
            return target
        except AbeleError:
            shutil.rmtree(target, ignore_errors=True)

    source = _original(name, progress)
    if saved.is_saved(source):
        return source
    architecture = _architecture_in(source)
    try:
        Conversion(Checkpoint(source, architecture), usual_formats(architecture), progress).save(target)
    except OSError as error:
        # Another process may have finished the same work first.
        if not saved.is_saved(target):
            raise AbeleError(
                f"Cannot keep the quantised model in {target}: {error}. "
                "ABELE_CACHE_DIR can name another folder."
            ) from error
    for outdated in versions.glob("[!.]*"):
        if outdated != target:
            shutil.rmtree(outdated, ignore_errors=True)
    return target


def _listing(folder: Path) -> list[tuple[str, int, int]]:
    files = sorted(path for path in folder.iterdir() if path.is_file())
    return [(path.name, path.stat().st_size, path.stat().st_ctime_ns) for path in files]


def _digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:12]
