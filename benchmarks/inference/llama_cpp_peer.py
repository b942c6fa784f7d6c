"""A Llama model from the hub, running in llama.cpp from a Q4_0 file."""

import json
import time
from collections.abc import Sequence
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
from safetensors.torch import load_file

from benchmarks.measure import THREADS


def write_q4_0(folder: Path, path: Path) -> None:
    """Convert a SmolLM2 checkpoint to float16, and have llama.cpp quantise that as it usually does."""
    config = json.loads((folder / "config.json").read_bytes())
    vocabulary = json.loads((folder / "tokenizer.json").read_bytes())["model"]
    unquantised = path.with_suffix(".f16")
    writer = gguf.GGUFWriter(unquantised, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary["vocab"], key=vocabulary["vocab"].get))
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in vocabulary["merges"]])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half_head = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, tensor in load_file(folder / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring values, where transformers pairs the two halves of a head.
            tensor = tensor.unflatten(0, (-1, 2, half_head)).transpose(1, 2).flatten(0, 2)
        array = (tensor.half() if tensor.ndim == 2 else tensor.float()).numpy()
        writer.add_tensor(names.get_name(name, (".weight",)), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
    llama_cpp._logger.set_verbose(False)
    if llama_cpp.llama_model_quantize(bytes(unquantised), bytes(path), settings):
        raise RuntimeError(f"llama.cpp could not quantise {unquantised}.")
    unquantised.unlink()


class LlamaCpp:
    def __init__(self, path: Path, flash_attention: bool) -> None:
        threads = {"n_threads": THREADS, "n_threads_batch": THREADS}
        self._model = llama_cpp.Llama(
            str(path), n_ctx=2048, flash_attn=flash_attention, verbose=False, **threads
        )

    def speeds(self, prompt: Sequence[int], steps: int) -> tuple[float, float]:
        """Tokens a second, in reading `prompt` and in decoding greedily after it."""
        self._model.reset()
        started = time.perf_counter()
        token = self.next_token(prompt)
        prompt_read = time.perf_counter()
        for _ in range(steps):
            token = self.next_token([token])
        return len(prompt) / (prompt_read - started), steps / (time.perf_counter() - prompt_read)

    def next_token(self, tokens: Sequence[int]) -> int:
        self._model.eval(tokens)
        logits = llama_cpp.llama_get_logits_ith(self._model.ctx, -1)
        return int(np.ctypeslib.as_array(logits, (self._model.n_vocab(),)).argmax())
