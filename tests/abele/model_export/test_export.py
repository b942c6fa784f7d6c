"""Exported models, as transformers and the gguf package read them."""

import json
import sys

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import abele
from abele._progress import silent
from abele.checkpoints.opening import open_checkpoint
from abele.cli import main
from abele.weights.formats import Q4_0, Int4, Packed
from abele.weights.matrix import Band
from tests.abele.adapters import save_in, with_quantised_weights, with_random_adapter
from tests.abele.families import FAMILIES, GGUF_FAMILIES
from tests.abele.gguf_files import WIDE, write_llama
from tests.abele.small_models import TOKENS, edit_json, logits_of, make_model

TABLE = Packed(4, 64, table=(-32, -25, -20, -16, -12, -9, -6, -3, 0, 3, 6, 10, 14, 19, 24, 31), scale_bits=8)


def read_by_transformers(path):
    arguments = {"gguf_file": path.name} if path.is_file() else {}
    folder = path.parent if arguments else path
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", dtype="float32", **arguments
    )


def stored_as(home, stored_format, **settings):
    """A model in `home`/small with every matrix in one format, and transformers' model with those weights."""
    reference = make_model(home / "float", **settings)
    checkpoint = open_checkpoint(str(home / "float"), silent)
    save_in(home / "small", checkpoint, lambda spec, matrix: [Band.encode(stored_format, matrix)])
    return with_quantised_weights(reference, home / "small")


def relative_error(found, expected):
    found, expected = (logits_of(model, TOKENS) for model in (found, expected))
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("kind", GGUF_FAMILIES)
def test_a_family_comes_back_from_gguf_to_transformers(tmp_path, kind):
    reference = make_model(tmp_path / "model", kind, **GGUF_FAMILIES[kind])
    abele.export(tmp_path / "model", tmp_path / "model.gguf")
    abele.export(tmp_path / "model.gguf", tmp_path / "back")
    assert relative_error(read_by_transformers(tmp_path / "back"), reference) < 1e-5


def test_a_gguf_file_keeps_its_bytes(tmp_path):
    write_llama(tmp_path, {"": "Q4_K", "attn_v": "Q6_K", "output": "Q5_1"}, **WIDE)
    report = abele.export(tmp_path / "small.gguf", tmp_path / "again.gguf")
    assert report.types == {"Q4_K": 7, "Q6_K": 1, "Q5_1": 1}
    files = (gguf.GGUFReader(tmp_path / name) for name in ("small.gguf", "again.gguf"))
    np.testing.assert_equal(*({tensor.name: tensor.data for tensor in file.tensors} for file in files))


@pytest.mark.parametrize(
    ("stored_format", "name", "error"),
    [
        (Int4(64), "Q4_1", 1e-6),
        (Packed(3, 32), "Q4_0", 1e-6),
        (TABLE, "Q8_0", 2e-3),
        (Packed(6, 16), "Q8_0", 0.05),
    ],
    ids=["offsets", "narrower", "table", "rounded"],
)
def test_other_formats_go_to_the_gguf_type_that_holds_them(tmp_path, stored_format, name, error):
    reference = stored_as(tmp_path, stored_format)
    assert [*abele.export(tmp_path / "small", tmp_path / "small.gguf").types] == [name]
    assert relative_error(read_by_transformers(tmp_path / "small.gguf"), reference) < error


@pytest.mark.parametrize(("name", "error"), [("merged", 1e-5), ("merged.gguf", 0.02)])
def test_an_adapter_is_merged(tmp_path, name, error):
    reference = with_random_adapter(stored_as(tmp_path, Q4_0))
    reference.save_pretrained(tmp_path / "adapter")
    abele.export(tmp_path / "small", tmp_path / name, adapter=tmp_path / "adapter")
    assert relative_error(read_by_transformers(tmp_path / name), reference) < error


COMPRESSED = {
    "symmetric": (Q4_0, "W4A16", 1e-6),
    "zero-points": (Packed(4, 64, offsets="zero_point"), "W4A16", 1e-6),
    "table": (TABLE, "W8A16", 1e-6),
    "rounded": (Int4(64), "W8A16", 0.01),
}


@pytest.mark.parametrize(("stored_format", "scheme", "error"), COMPRESSED.values(), ids=COMPRESSED)
def test_compressed_tensors_word_by_word(tmp_path, stored_format, scheme, error):
    expected = stored_as(tmp_path, stored_format).model.layers[1].self_attn.k_proj.weight.data
    assert scheme in abele.export(tmp_path / "small", tmp_path / "out", format="compressed-tensors").types
    tensors, bits = load_file(tmp_path / "out" / "model.safetensors"), int(scheme[1])

    def signed(words):
        return (words[..., None] >> torch.arange(0, 32, bits) & 2**bits - 1).flatten(1) - 2 ** (bits - 1)

    words, scale, zeros = (
        tensors.get(f"model.layers.1.self_attn.k_proj.weight_{x}") for x in ("packed", "scale", "zero_point")
    )
    levels = signed(words).unflatten(1, (scale.shape[1], -1)) - (
        0 if zeros is None else signed(zeros.T).T[..., None]
    )
    assert torch.linalg.norm((levels * scale[..., None]).flatten(1) - expected) < error * torch.linalg.norm(
        expected
    )


@pytest.mark.manual
@pytest.mark.parametrize(("stored_format", "scheme", "error"), COMPRESSED.values(), ids=COMPRESSED)
def test_compressed_tensors_in_its_own_library(tmp_path, stored_format, scheme, error):
    reference = stored_as(tmp_path, stored_format)
    abele.export(tmp_path / "small", tmp_path / "out", format="compressed-tensors")
    assert relative_error(read_by_transformers(tmp_path / "out"), reference) < 3 * error


@pytest.mark.parametrize(
    ("kind", "message"),
    [("gptj", "cannot run this gptj"), ("gemma2", "attention scale"), ("qwen3_moe", "experts")],
)
def test_what_llama_cpp_would_run_differently_is_refused(tmp_path, kind, message):
    make_model(tmp_path / "model", kind, **FAMILIES[kind] | ({"head_dim": 16} if kind == "gemma2" else {}))
    with pytest.raises(abele.AbeleError, match=message):
        abele.export(tmp_path / "model", tmp_path / "model.gguf")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_the_command_replaces_nothing(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        sys, "argv", ["abele", "export", str(folder), str(tmp_path / "out"), "--format", "gguf", "--json"]
    )
    with pytest.raises(SystemExit):
        main()
    assert json.loads(capsys.readouterr().out)["size"] == (tmp_path / "out").stat().st_size
    with pytest.raises(SystemExit, match="already exists"):
        main()
    with pytest.raises(abele.AbeleError, match="already holds something"):
        abele.export(folder, folder)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_floats_keep_their_type_whatever_the_configuration_says(tmp_path, dtype):
    make_model(tmp_path / "model", dtype=getattr(torch, dtype))
    edit_json(tmp_path / "model" / "config.json", dtype="bfloat16")
    assert [*abele.export(tmp_path / "model", tmp_path / "out").types] == [dtype]
