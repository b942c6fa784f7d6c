"""From the name of a model to the model, by way of the cache."""

import os
from pathlib import Path

from abele._instances import check_replicas
from abele._memory import refusing_too_large
from abele._progress import Progress, silent
from abele.errors import AbeleError
from abele.models import cache
from abele.models.adapter import AdapterFolder
from abele.models.architecture import Architecture
from abele.models.checkpoint import Checkpoint
from abele.models.config import Config
from abele.models.conversion import Conversion, usual_formats
from abele.models.model import Model
from abele.models.network import Network
from abele.models.registry import architecture_of
from abele.quantization import saved
from abele.text.tokenizer import Tokenizer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@refusing_too_large()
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
        AbeleError: If the model cannot be found, read or run, or is too large for the memory.
    """
    check_replicas(replicas)
    opened = None if adapter is None else AdapterFolder(Path(os.path.expanduser(adapter)))
    if quantize:
        network, tokenizer = open_quantised(os.fspath(model), progress, int8_activations)
    else:
        checkpoint = open_checkpoint(os.fspath(model), progress, bits=32)
        network, tokenizer = checkpoint.network(), Tokenizer.from_folder(checkpoint.folder)
    return Model(opened.added_to(network) if opened else network, tokenizer, progress, replicas)


def open_quantised(
    name: str, progress: Progress, int8_activations: bool = False
) -> tuple[Network, Tokenizer]:
    """A model in a folder or on the hub, with 4-bit weights."""
    folder = _local_folder(name)
    if folder and saved.is_saved(folder):
        return _open_saved(folder, int8_activations)
    entry = cache.entry_for(name, folder)
    if os.path.exists(entry):
        try:
            saved.check_copies(entry)
            return _open_saved(entry, int8_activations)
        except AbeleError:
            cache.drop(entry)

    folder = folder or _download(name, progress, bits=4)
    if saved.is_saved(folder):
        return _open_saved(folder, int8_activations)
    architecture = _architecture_in(folder, bits=4)
    cache.fill(entry, Conversion(Checkpoint(folder, architecture), usual_formats(architecture), progress))
    return _open_saved(entry, int8_activations)


def open_checkpoint(name: str, progress: Progress, bits: int = 0) -> Checkpoint:
    """The float weights of a model in a folder or on the hub. `bits` is as for `architecture_of`."""
    folder = _local_folder(name) or _download(name, progress, bits)
    if saved.is_saved(folder):
        raise AbeleError(f"{name} holds only quantised weights, and this needs the float ones.")
    return Checkpoint(folder, _architecture_in(folder, bits))


def lasting_name(name: str) -> str:
    """A name for the same model that holds in any working directory."""
    folder = _local_folder(name)
    return os.path.abspath(folder) if folder else name


def original_of(name: str) -> str:
    """The name of the float model that a folder was quantised from, or `name` if it is not quantised."""
    folder = _local_folder(name)
    if folder and saved.is_saved(folder):
        return Config.read(folder / saved.MANIFEST).get("source", str)
    return name


def _open_saved(folder: Path, int8_activations: bool) -> tuple[Network, Tokenizer]:
    architecture, weights = _architecture_in(folder, bits=4), saved.SavedWeights(folder)
    weights.check(architecture.arrays(weights.formats))
    return Network(architecture, weights.formats, weights.array, int8_activations), Tokenizer.from_folder(
        folder
    )


def _architecture_in(folder: Path, bits: int) -> Architecture:
    return architecture_of(Config.read(folder / "config.json"), bits)


def _local_folder(name: str) -> Path | None:
    """The folder of this name, or None if it can only be a name on the hub."""
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        return path
    if os.path.exists(path):
        raise AbeleError(f"{name} is a file. Give the folder that holds config.json and the weights.")
    return None


def _download(name: str, progress: Progress, bits: int) -> Path:
    # Importing the hub's client takes longer than opening a cached model.
    from abele.models.hub import download

    progress("Downloading", None)
    return download(name, bits)
