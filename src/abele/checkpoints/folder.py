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
from abele.weights.safetensors import FloatWeights, TensorFolder


def open_folder(folder: Path, name: str, bits: int = 0) -> Checkpoint:
    """The model in `folder`, which is to be known as `name`. `bits` is as for `architecture_of`."""
    settings = {CONFIG: read_bytes(folder / CONFIG)}
    if (folder / GENERATION_CONFIG).exists():
        settings[GENERATION_CONFIG] = read_bytes(folder / GENERATION_CONFIG)
    config = Config(parse_json(settings[CONFIG], str(folder / CONFIG)), str(folder / CONFIG))
    if saved.is_saved(folder):
        architecture = checked_architecture(config, min(bits, 4))
        stored = saved.SavedWeights(folder, architecture.weights)
        original = stored.manifest.get("source")
        original = original if isinstance(original, str) else name
        return Checkpoint(name, architecture, stored, Tokenizer.from_folder(folder), settings, original)

    architecture, tensors = checked_architecture(config, bits), TensorFolder(folder)
    if architecture.is_tied and _has_own_head(tensors, architecture):
        config = Config({**config.values, "tie_word_embeddings": False}, config.source)
        architecture, settings[CONFIG] = architecture_of(config, bits), json.dumps(config.values).encode()
    weights = FloatWeights(tensors, architecture)
    return Checkpoint(name, architecture, weights, Tokenizer.from_folder(folder), settings, name)


def checked_architecture(config: Config, bits: int) -> Architecture:
    """`architecture_of`, for a model whose weights can be read."""
    if "quantization_config" in config:
        raise AbeleError(f"{config.source} is already quantised another way. Use the model's float version.")
    return architecture_of(config, bits)


def _has_own_head(tensors: TensorFolder, architecture: Architecture) -> bool:
    """Whether a head is stored that differs from the embedding, which transformers then does not tie."""
    spec = architecture.weights["embedding"]
    embedding, *heads = (
        tensors.find(architecture, form[0].name) for form in (spec.pieces, *spec.alternatives)
    )
    return any(embedding and head and not tensors.are_equal(embedding, head) for head in heads)
