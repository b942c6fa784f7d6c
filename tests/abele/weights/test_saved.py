"""The folder of a quantised model."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import abele
from abele._progress import silent
from abele.checkpoints.opening import open_checkpoint
from abele.weights.formats import Int4
from abele.weights.matrix import Band
from tests.abele.adapters import save_in
from tests.abele.small_models import edit_json, make_model


@pytest.fixture
def saved(folder, cache):
    abele.load(folder)
    return shutil.copytree(next(cache.glob("models/*/*")), folder.with_name("saved"))


def test_it_runs_anywhere_without_the_original(folder, saved, cache):
    expected = abele.load(folder).generate("Hi", max_tokens=8, temperature=0).text
    shutil.rmtree(folder)
    shutil.rmtree(cache / "models")
    assert abele.load(saved).generate("Hi", max_tokens=8, temperature=0).text == expected


def test_its_arrays_are_plain_safetensors_that_are_mapped_where_xla_can_use_them(saved):
    model = open_checkpoint(str(saved), silent)
    arrays = {
        name: x
        for spec in model.architecture.weights.values()
        for name, x in model.weights.arrays(spec).items()
    }
    for name, expected in load_file(saved / "weights.safetensors").items():
        array = arrays[name]
        np.testing.assert_array_equal(array, expected, strict=True)
        assert isinstance(array, np.memmap)
        assert array.ctypes.data % 64 == 0 or array.nbytes % 64


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 3}, "version 3.* Upgrade"),
        ({"format": "other"}, "does not describe"),
        ({"matrices": {"embedding": [{"rows": 258, "format": {"bits": 3}}]}}, "cannot be understood"),
        ({"matrices": {"embedding": [{"rows": 9, "format": {"bits": 8, "group_size": 4}}]}}, "258 rows"),
        ({"matrices": {}}, "needs the matrix embedding"),
    ],
)
def test_a_manifest_that_is_not_understood_is_refused(saved, changes, message):
    edit_json(saved / "abele.json", **changes)
    with pytest.raises(abele.AbeleError, match=message):
        abele.load(saved)


def test_arrays_that_do_not_match_the_manifest_are_named(saved):
    matrices = json.loads((saved / "abele.json").read_text())["matrices"]
    edit_json(
        saved / "abele.json",
        matrices=matrices | {"layers.0.down": [{"rows": 64, "format": Int4(32).to_json()}]},
    )
    with pytest.raises(abele.AbeleError, match=r"layers\.0\.down\.weight_compressed"):
        abele.load(saved)


def test_it_cannot_run_unquantised(saved):
    with pytest.raises(abele.AbeleError, match="only quantised weights"):
        abele.load(saved, quantize=False)


def test_a_tied_head_is_the_embedding_also_in_four_bits_after_saving(tmp_path):
    source = tmp_path / "float"
    size = {"vocab_size": 3, "hidden_size": 4, "num_attention_heads": 2, "bos_token_id": 0, "eos_token_id": 0}
    make_model(source, tie_word_embeddings=True, **size)
    tensors = {name: np.zeros_like(array) for name, array in load_file(source / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"] = np.float32([[0, 5, 10, 15], [15, 10, 5, 0], [0, 0, 15, 15]])
    # The first layer adds a constant, and the last norm then scales the sum to the state [1, 0, 1, 2].
    edit_json(source / "config.json", mlp_bias=True)
    for layer in range(2):
        for name, length in (("gate", 128), ("up", 128), ("down", 4)):
            tensors[f"model.layers.{layer}.mlp.{name}_proj.bias"] = np.zeros(length, np.float32)
    tensors["model.layers.0.mlp.down_proj.bias"] = np.float32([16, 11, 6, 1])
    tensors["model.norm.weight"] = np.float32([1, 0, 1, 2])
    save_file(tensors, source / "model.safetensors")

    checkpoint = open_checkpoint(str(source), silent)
    save_in(tmp_path / "saved", checkpoint, lambda spec, matrix: [Band.encode(Int4(4), matrix)])
    for model in (abele.load(source, quantize=False), abele.load(tmp_path / "saved")):
        np.testing.assert_allclose(model.logits([0]), [[40, 20, 45]], rtol=1e-6)

    edit_json(source / "config.json", tie_word_embeddings=False)
    with pytest.raises(abele.AbeleError, match=r"lack the tensor lm_head\.weight"):
        abele.load(source)
