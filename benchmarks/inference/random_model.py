"""A Q4_0 file with the layers of Mistral 7B, random weights, and another model's tokenizer."""

from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import snapshot_download

from benchmarks.quantization.llama_cpp_files import llama_writer, write_all

_WIDTH, _INNER, _KEYS = 4096, 14336, 1024
_CONFIG = {
    "max_position_embeddings": 8192,
    "hidden_size": _WIDTH,
    "intermediate_size": _INNER,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "vocab_size": 49152,
}
_MATRICES = {
    "attn_q": (_WIDTH, _WIDTH),
    "attn_k": (_KEYS, _WIDTH),
    "attn_v": (_KEYS, _WIDTH),
    "attn_output": (_WIDTH, _WIDTH),
    "ffn_gate": (_INNER, _WIDTH),
    "ffn_up": (_INNER, _WIDTH),
    "ffn_down": (_WIDTH, _INNER),
}


def write_random_7b(tokenizer: str, path: Path) -> None:
    writer = llama_writer(path, _CONFIG, Path(snapshot_download(tokenizer, allow_patterns=["*.json"])))
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    kind, rng, ones = gguf.GGMLQuantizationType.Q4_0, np.random.default_rng(0), np.ones(_WIDTH, np.float32)

    def matrix(rows: int, columns: int) -> np.ndarray:
        return gguf.quantize(rng.standard_normal((rows, columns), np.float32) / columns**0.5, kind)

    table = matrix(_CONFIG["vocab_size"], _WIDTH)
    for name in ("token_embd", "output"):
        writer.add_tensor(f"{name}.weight", table, raw_dtype=kind)
    writer.add_tensor("output_norm.weight", ones)
    # Every layer has the same values, but its own copy of them in the file.
    matrices = {name: matrix(*shape) for name, shape in _MATRICES.items()}
    for layer in range(_CONFIG["num_hidden_layers"]):
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", ones)
        for name, blocks in matrices.items():
            writer.add_tensor(f"blk.{layer}.{name}.weight", blocks, raw_dtype=kind)
    write_all(writer)
