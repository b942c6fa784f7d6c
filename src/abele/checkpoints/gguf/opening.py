"""Opening a GGUF file."""

import json
from pathlib import Path

from abele.architectures.registry import architecture_of
from abele.checkpoints.checkpoint import CONFIG, GENERATION_CONFIG, Checkpoint
from abele.checkpoints.gguf.families import FAMILIES
from abele.checkpoints.gguf.settings import ROPE_TENSORS, config_from, family_name
from abele.checkpoints.gguf.tensors import GgufWeights, floats_of
from abele.checkpoints.gguf.vocabulary import Vocabulary
from abele.config import Config
from abele.text.tokenizer import Tokenizer
from abele.weights.gguf.container import GgufFile


def open_gguf(path: Path, name: str, bits: int = 0) -> Checkpoint:
    """The model in a file, or in the parts of a split one. The other arguments are as for `open_folder`."""
    file, source = GgufFile(path), str(path)
    shapes = {key: tensor.shape for key, tensor in file.tensors.items()}
    factors = {key: floats_of(file, key).ravel().tolist() for key in ROPE_TENSORS if key in shapes}
    config = config_from(file.metadata, shapes, factors, source)
    architecture = architecture_of(Config(config, source), min(bits, 4))
    weights = GgufWeights(file, architecture, FAMILIES[family_name(file.metadata, source)])
    vocabulary = Vocabulary(file.metadata, source)
    settings = {CONFIG: config | vocabulary.token_ids(), GENERATION_CONFIG: vocabulary.generation_config()}
    tokenizer = Tokenizer(vocabulary.tokenizer_files(), source, config)
    return Checkpoint(
        name, architecture, weights, tokenizer, {k: json.dumps(v).encode() for k, v in settings.items()}, name
    )
