"""The example and the commands give on several devices and instances what they give on one."""

import json
import re

import numpy as np
import pytest
import safetensors.numpy

import abele
from tests.abele.adapters import TEXT
from tests.abele.small_models import make_model
from tests.scaling.processes import ROOT, python


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("ABELE_CACHE_DIR", str(tmp_path / "cache"))
    make_model(tmp_path / "model", num_hidden_layers=1, num_key_value_heads=4, head_dim=32)
    return tmp_path / "model"


def test_gpt_moves_from_instances_to_devices_through_a_checkpoint(text, tmp_path):
    def losses(*options, **where):
        size = ["--layers", 1, "--width", 16, "--sequence", 8, "--learning-rate", 0.01]
        output = python(ROOT / "examples/train_gpt.py", text, *size, *options, **where).stdout
        return [float(loss) for loss in re.findall(r"loss (\S+)", output)]

    saved = ["--checkpoint", tmp_path / "saved"]
    moved = losses("--steps", 3, *saved, instances=2)
    moved += losses("--steps", 6, *saved, devices=4, ABELE_REMOTE_BUFFERS="host")
    # The last of the four printed places may round either way.
    np.testing.assert_allclose(moved, losses("--steps", 6), rtol=0, atol=1.01e-4)


def test_generation(model):
    options = ["--model", model, "--max-tokens", 8, "--seed", 1, "--no-int8-activations", "--json"]
    process = python("-m", "abele", "generate", *options, instances=2, stdin="Hello")
    reply = json.loads(process.stdout.removeprefix("[0] "))
    assert reply["text"] == abele.load(model).generate("Hello", max_tokens=8, seed=1).text


def test_finetuning_resumes_on_instances(model, text, tmp_path):
    settings = {"model": model, "context": 16, "batch_size": 2, "int8_activations": False}
    alone = abele.finetune(text, output=tmp_path / "alone", steps=3, **settings)
    abele.finetune(text, output=tmp_path / "shared", steps=1, **settings)
    options = ["--model", model, "--context", 16, "--output", tmp_path / "shared", "--steps", 3, "--json"]
    options.append("--no-int8-activations")
    report = json.loads(
        python("-m", "abele", "finetune", text, *options, instances=2).stdout.removeprefix("[0] ")
    )
    assert report["resumed_from"] == 1
    np.testing.assert_allclose(report["losses"], alone.losses, atol=1e-4)
    found, expected = (
        safetensors.numpy.load_file(tmp_path / name / "adapter_model.safetensors")
        for name in ("shared", "alone")
    )
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, atol=1e-4)
