"""From the name of a model to the model, by way of the cache."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from abele._files import read_bytes
from abele._instances import check_replicas
from abele._memory import refusing_too_large
from abele._progress import Progress, silent
from abele.adapters import peft_files
from abele.adapters.peft_files import AdapterFolder
from abele.checkpoints import cache
from abele.checkpoints.checkpoint import CONFIG, GENERATION_CONFIG, Checkpoint
from abele.checkpoints.names import DEFAULT_MODEL, at_revision, local_path, split_revision
from abele.checkpoints.opening import open_checkpoint, open_float
from abele.checkpoints.repacking import save_repacked
from abele.errors import AbeleError
from abele.generation.generator import USUAL_BATCH, Serving, Variant
from abele.model import Model
from abele.network.network import Network
from abele.quantization import default
from abele.weights import saved
from abele.weights.held_floats import HeldFloats, widest_format
from popxl.extend import require_memory

# Naming this branch asks the hub for its newest commit, which a bare name then stays at.
_NEWEST = "main"


@refusing_too_large()
def load(
    model: str | os.PathLike[str] | None = None,
    *,
    revision: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    quantize: bool = True,
    dtype: str | None = None,
    int8_activations: bool = False,
    replicas: int = 1,
    adapters: Mapping[str, str | os.PathLike[str]] | None = None,
    draft: str | os.PathLike[str] | None = None,
    kv_cache_bytes: int | None = None,
    kv_cache_bits: int | None = None,
    max_batch: int = USUAL_BATCH,
    progress: Progress = silent,
) -> Model:
    """Open a language model from a folder or from the Hugging Face hub.

    Args:
        model: A folder, or else a name on the hub. By default it is the one that `adapter` was made for,
            or with no adapter SmolLM2-135M-Instruct.
        revision: A branch, tag or commit of a model on the hub, as is "NAME@REVISION".
        adapter: A folder with a LoRA adapter in PEFT's format, such as `abele.finetune` writes.
        quantize: Run float weights in 4 bits. The result is cached, so that later loads only map it.
        dtype: With `quantize=False`, the type that matrices are held in: "float32", "float16" or "bfloat16".
            By default it is the one that they are stored in, but on a GPU float32 becomes bfloat16.
        int8_activations: Round the inputs of quantised layers to 8 bits, which is faster.
        replicas: How many parts generation cuts each layer into, over all devices and instances.
        adapters: The folders of adapters that a request can choose by name, in place of `adapter`.
        draft: A smaller model with the same tokenizer, which guesses tokens for speculative decoding.
        kv_cache_bytes: The most memory for keys and values. Requests wait while it is full.
        kv_cache_bits: 8, 16 or 32 for each of their entries. By default it suits the weights.
        max_batch: The most requests that run together.
        progress: Called with the name of a long stage, and the fraction of it done or None.

    Raises:
        AbeleError: If the model cannot be found, read or run, or is too large for the memory.
    """
    check_replicas(replicas)
    if dtype is not None and quantize:
        raise AbeleError("dtype is the type of float weights, so it needs quantize=False (--no-quantize).")
    widest = widest_format(dtype)
    name, folder = resolve(model, adapter, revision)

    def opened(name: str) -> Variant:
        files = open_quantised(name, progress) if quantize else open_float(name, progress, widest.bits)
        weights = files.weights if quantize else HeldFloats(files.weights, widest, keeps_halves=dtype is None)
        network = Network(
            files.architecture, weights, None, int8_activations and weights.is_quantised, replicas
        )
        if not quantize:
            require_memory(network.weight_bytes, name)
        return Variant(network, files)

    def with_adapter(folder: AdapterFolder) -> Variant:
        network = base.network.with_adapter(folder.adapter_for(base.checkpoint))
        return Variant(network, adapted(base.checkpoint, folder))

    serving = Serving(kv_cache_bytes=kv_cache_bytes, kv_cache_bits=kv_cache_bits, max_batch=max_batch)
    folders = {key: AdapterFolder(Path(os.path.expanduser(path))) for key, path in (adapters or {}).items()}
    base = opened(name)
    serving = replace(
        serving,
        adapters={key: with_adapter(folder) for key, folder in folders.items()},
        draft=None if draft is None else opened(os.fspath(draft)),
    )
    main = with_adapter(folder) if folder else base
    return Model(main.network, main.checkpoint, progress, serving)


def resolve(
    model: str | os.PathLike[str] | None, adapter: str | os.PathLike[str] | None, revision: str | None = None
) -> tuple[str, AdapterFolder | None]:
    """The name of the model that these arguments of `load` mean, and the adapter."""
    path = None if model is None else local_path(os.fspath(model))
    # As in transformers, a model's folder may hold an adapter, or be only that.
    if path and os.path.exists(path / peft_files.CONFIG):
        if adapter is not None and not os.path.samefile(path, os.path.expanduser(adapter)):
            raise AbeleError(f"{model} holds an adapter of its own, so it cannot take {adapter} too.")
        model, adapter = model if (path / CONFIG).exists() else None, path
    folder = None if adapter is None else AdapterFolder(Path(os.path.expanduser(adapter)))
    if model is None:
        model = folder.base() if folder else DEFAULT_MODEL
    return at_revision(model, revision), folder


def adapted(model: Checkpoint, adapter: AdapterFolder) -> Checkpoint:
    """`model` with the tokenizer, chat template and generation settings of an adapter that has its own."""
    path = adapter.folder / GENERATION_CONFIG
    settings = {**model.settings, GENERATION_CONFIG: read_bytes(path)} if path.exists() else model.settings
    return replace(model, tokenizer=model.tokenizer.overridden_by(adapter.folder), settings=settings)


def open_quantised(name: str, progress: Progress) -> Checkpoint:
    """A model that Abele quantised, or else its copy in the cache, which is quantised or repacked."""
    path, (repository, revision) = local_path(name), split_revision(name)
    if path and saved.is_saved(path):
        return open_checkpoint(name, progress, bits=4)
    model = open_checkpoint(name, progress, bits=4) if revision and not _is_commit(revision) else None
    # A revision shares the bare name's entry while that is of the same commit.
    entry, wanted = cache.entry_for(repository, path, default.RECIPE), model.name if model else name
    if revision and cache.commit_of(repository) != wanted:
        if revision == _NEWEST:
            cache.drop(entry)
        else:
            entry = cache.entry_for(wanted, None, default.RECIPE)
    if cached := cache.opened(entry):
        return cached
    model = model or open_checkpoint(name, progress, bits=4)
    if isinstance(model.weights, saved.SavedWeights):
        return model
    save = save_repacked if model.weights.is_quantised else default.save
    return cache.fill(entry, lambda folder: save(model, folder, progress))


def _is_commit(revision: str) -> bool:
    return len(revision) == 40 and set(revision) <= set("0123456789abcdef")
