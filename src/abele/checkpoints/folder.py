"""Opening a model's folder, whether Hugging Face's libraries wrote it or Abele did."""

import json
from pathlib import Path

from abele._files import parse_json, read_bytes
from abele.architectures.architecture import Architecture
from abele.architectures.registry import architecture_of
from abele.checkpoints.checkpoint import CONFIG, GENERATION_CONFIG, Checkpoint
from abele.config import Config
from abele.errors import AbeleError
from abele.text.tokenizer import Tokenizer
from abele.weights import saved
from abele.weights.prequantised.source import SCHEMES, PrequantisedWeights
from abele.weights.safetensors import FloatWeights, TensorFolder

# Older tools keep their settings apart from config.json.
QUANTISATION_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


def open_folder(folder: Path, name: str, bits: int = 0) -> Checkpoint:
    """The model in `folder`, which is to be known as `name`. `bits` is as for `architecture_of`."""
    settings = {CONFIG: read_bytes(folder / CONFIG)}
    if (folder / GENERATION_CONFIG).exists():
        settings[GENERATION_CONFIG] = read_bytes(folder / GENERATION_CONFIG)
    config = Config(parse_json(settings[CONFIG], str(folder / CONFIG)), str(folder / CONFIG))
    if saved.is_saved(folder):
        architecture = architecture_of(config, min(bits, 4))
        stored = saved.SavedWeights(folder, architecture.weights)
        original = stored.manifest.get("source")
        original = original if isinstance(original, str) else name
        return Checkpoint(name, architecture, stored, Tokenizer.from_folder(folder), settings, original)

    quantisation = quantisation_of(config, folder)
    architecture, tensors = (
        architecture_of(config, min(bits, 4) if quantisation else bits),
        TensorFolder(folder),
    )
    if architecture.is_tied and _has_own_head(tensors, architecture):
        config = Config({**config.values, "tie_word_embeddings": False}, config.source)
        architecture, settings[CONFIG] = architecture_of(config), json.dumps(config.values).encode()
    weights = (
        PrequantisedWeights(tensors, architecture, quantisation)
        if quantisation
        else FloatWeights(tensors, architecture)
    )
    return Checkpoint(name, architecture, weights, Tokenizer.from_folder(folder), settings, name)


def quantisation_of(config: Config, folder: Path | None = None) -> Config | None:
    """How another tool quantised the model, if one did, with a quant_method that can be read."""
    if "quantization" in config:
        settings = config.section("quantization").with_defaults({"quant_method": "mlx"})
    elif "quantization_config" in config:
        settings = config.section("quantization_config")
    elif folder and (files := [name for name in QUANTISATION_FILES if (folder / name).exists()]):
        settings = Config.read(folder / files[0]).with_defaults(
            {"quant_method": QUANTISATION_FILES[files[0]]}
        )
    else:
        return None
    if (method := settings.values.get("quant_method")) not in list(SCHEMES):
        raise AbeleError(
            f"{config.source} is already quantised another way: its quant_method is {method!r}, and only "
            f"{', '.join(SCHEMES)} can be read. Use the model's float version."
        )
    return settings


def _has_own_head(tensors: TensorFolder, architecture: Architecture) -> bool:
    """Whether a head is stored that differs from the embedding, which transformers then does not tie."""
    spec = architecture.weights["embedding"]
    embedding, *heads = (
        tensors.find(architecture, form[0].name) for form in (spec.pieces, *spec.alternatives)
    )
    marks = (f"{form[0].module}.{scheme.MARK}" for form in spec.alternatives for scheme in SCHEMES.values())
    if any(tensors.find(architecture, mark) for mark in marks):
        return True
    return any(embedding and head and not tensors.are_equal(embedding, head) for head in heads)
