"""The type that a float model's matrices are held in, and the kernel that a model reports."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import abele
from abele._progress import silent
from abele.checkpoints.opening import open_float
from abele.weights.held_floats import HeldFloats, widest_format
from abele_kernels import _int4_trial
from tests.abele.gguf_files import write_llama
from tests.abele.small_models import logits_of, make_model
from tests.pretend_gpu import pretend_gpu

TOKENS = [5, 80, 200, 7, 31]


def held_types(model):
    network = model._network
    matrices = [spec for spec in network.architecture.weights.values() if spec.is_matrix]
    return {band.format.dtype.name for spec in matrices for band in network.source.bands(spec)}


@pytest.mark.parametrize(("kind", "dtype"), [("llama", "bfloat16"), ("gpt2", "float16")])
def test_halves_stay_as_stored_and_lose_nothing(tmp_path, kind, dtype):
    reference = make_model(tmp_path, kind, getattr(torch, dtype))
    model = abele.load(tmp_path, quantize=False)
    assert held_types(model) == {dtype}
    np.testing.assert_allclose(model.logits(TOKENS), logits_of(reference, TOKENS), atol=2e-5)
    assert held_types(abele.load(tmp_path, quantize=False, dtype="float32")) == {"float32"}


def test_a_gguf_file_keeps_its_halves(tmp_path):
    write_llama(tmp_path, {"": "BF16", "attn_v": "F16", "ffn_down": "F16"})
    files = open_float(str(tmp_path / "small.gguf"), silent)
    held, specs = HeldFloats(files.weights, widest_format(None), True), files.architecture.weights
    for role, dtype in {"output": "bfloat16", "down": "float16", "qkv": "float32"}.items():
        spec = specs[f"layers.0.{role}"]
        (band,) = held.bands(spec)
        assert band.format.dtype.name == dtype
        np.testing.assert_array_equal(band.floats(), files.weights.floats(spec))


def test_float32_becomes_bfloat16_only_on_a_gpu(folder, monkeypatch):
    assert held_types(abele.load(folder, quantize=False)) == {"float32"}
    pretend_gpu(monkeypatch)
    network = abele.load(folder, quantize=False)._network
    stored = torch.tensor(load_file(folder / "model.safetensors")["model.layers.0.mlp.down_proj.weight"])
    held = network.source.floats(network.architecture.weights["layers.0.down"])
    np.testing.assert_array_equal(held, stored.bfloat16().float())
    assert held_types(abele.load(folder, quantize=False, dtype="float32")) == {"float32"}


def test_a_type_that_cannot_be_used_is_refused(folder):
    with pytest.raises(abele.AbeleError, match="'bfloat16', not 'int8'"):
        abele.load(folder, quantize=False, dtype="int8")
    with pytest.raises(abele.AbeleError, match="needs quantize=False"):
        abele.load(folder, dtype="float16")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.mlp.down_proj.weight"][0, 0] = 1e5
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(abele.AbeleError, match="layers.0.down.*too large for float16"):
        abele.load(folder, quantize=False, dtype="float16").logits(TOKENS)


def test_only_a_model_with_int4_weights_reports_the_gpu_kernel(tmp_path, monkeypatch):
    write_llama(tmp_path, {"": "Q4_0"})
    packed, int4 = map(abele.load, (tmp_path / "small.gguf", Path(__file__).parents[2] / "stored/model-1"))
    pretend_gpu(monkeypatch)
    monkeypatch.setattr(_int4_trial, "_try", lambda *_: print)
    assert (packed._network.kernel, int4._network.kernel) == ("xla", "gpu")
