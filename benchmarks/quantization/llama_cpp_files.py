"""llama.cpp's files of a SmolLM2 model, made with its own programs."""

import json
import subprocess
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
from safetensors import safe_open

from abele.checkpoints.checkpoint import Checkpoint
from abele.weights.formats import Float32
from abele.weights.matrix import Band, Layout
from abele.weights.source import WeightSource
from abele.weights.spec import WeightSpec
from benchmarks.measure import THREADS

IMATRIX_CHUNKS = 8


def llama_writer(path: Path, config: dict, folder: Path) -> gguf.GGUFWriter:
    """One that has the settings of `config`, and the tokenizer and chat template in `folder`."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_vocab_size(config["vocab_size"])
    _add_tokenizer(writer, folder)
    return writer


def write_bfloat16(folder: Path, path: Path) -> None:
    """The checkpoint in `folder` as a GGUF file, with its values, tokenizer and chat template."""
    config = json.loads((folder / "config.json").read_bytes())
    writer = llama_writer(path, config, folder)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half_head = config["hidden_size"] // config["num_attention_heads"] // 2
    with safe_open(folder / "model.safetensors", "np") as file:
        for name in file.keys():  # noqa: SIM118
            array, stored_name = file.get_tensor(name), names.get_name(name, (".weight",))
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                # llama.cpp rotates neighbouring values, where transformers pairs the two halves of a head.
                array = array.reshape(-1, 2, half_head, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
            if array.ndim == 1:
                writer.add_tensor(stored_name, array.astype(np.float32))
            else:
                words = array.astype(ml_dtypes.bfloat16).view(np.uint8)
                writer.add_tensor(stored_name, words, raw_dtype=gguf.GGMLQuantizationType.BF16)
    write_all(writer)


def write_all(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens]
    )
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
    writer.add_add_bos_token(False)


def quantised(folder: Path, stem: Path, kind: str, calibration: Path | None) -> Path:
    """The file of this `kind`, with an importance matrix if there is a text. It is made only once."""
    floats, matrix = Path(f"{stem}-BF16.gguf"), Path(f"{stem}-imatrix.gguf")
    path = Path(f"{stem}-{kind}{'-imatrix' if calibration else ''}.gguf")
    if path.exists():
        return path
    if not floats.exists():
        write_bfloat16(folder, floats)
    threads = str(THREADS)
    if calibration and not matrix.exists():
        settings = "--chunks", str(IMATRIX_CHUNKS), "-c", "512", "--no-ppl", "-t", threads
        _run("llama-imatrix", "-m", floats, "-f", calibration, "-o", matrix, *settings)
    unfinished = path.with_suffix(".unfinished")
    _run("llama-quantize", *(("--imatrix", matrix) if calibration else ()), floats, unfinished, kind, threads)
    return unfinished.rename(path)


def _run(*command: str | Path) -> None:
    subprocess.run(command, check=True, capture_output=True)


class Dequantised(WeightSource):
    """The weights of a file that was made from `model`, as the `gguf` package decodes them."""

    is_quantised = False

    def __init__(self, path: Path, model: Checkpoint) -> None:
        self._tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
        self._names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.architecture.layers)
        self._half_head = model.architecture.head_width // 2

    def layout(self, spec: WeightSpec) -> Layout:
        return Layout.whole(Float32(), spec.shape)

    def bands(self, spec: WeightSpec) -> list[Band]:
        return [Band.encode(Float32(), self.floats(spec))]

    def vector(self, spec: WeightSpec) -> np.ndarray:
        return self.floats(spec)

    def floats(self, spec: WeightSpec) -> np.ndarray:
        return np.concatenate([self._piece(piece.name) for piece in spec.pieces])

    def _piece(self, name: str) -> np.ndarray:
        tensor = self._tensors[self._names.get_name(name, (".weight",))]
        array = gguf.dequantize(tensor.data, tensor.tensor_type)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            return array.reshape(-1, self._half_head, 2, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        return array
