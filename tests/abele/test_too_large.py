"""What cannot fit in memory is refused, with the size needed and the size available."""

import json
import os
import sys

import pytest

import abele
from abele.cli import main
from popxl import _memory
from tests.abele.small_models import edit_json, make_model

SIZES = r"needs [\d,.]+ [MGT]B of memory, but 20.00 MB is available"


@pytest.fixture(autouse=True)
def little_memory(monkeypatch):
    monkeypatch.setattr(_memory, "_least_room", lambda: (20e6, "here"))


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    make_model(folder, max_position_embeddings=10**6)
    return folder


def never_compile(stage, done):
    assert stage != "Compiling"


@pytest.mark.parametrize("quantize", [True, False])
@pytest.mark.parametrize(
    "key", ["num_hidden_layers", "vocab_size", "intermediate_size", "hidden_size", "head_dim"]
)
def test_an_absurd_configuration(folder, key, quantize):
    edit_json(folder / "config.json", **{key: 10**9})
    with pytest.raises(abele.AbeleError, match=SIZES) as refusal:
        abele.load(folder, quantize=quantize)
    assert isinstance(refusal.value, MemoryError)


def test_the_size_of_a_billion_layers(tmp_path):
    layer = make_model(tmp_path).model.layers[0]
    edit_json(tmp_path / "config.json", num_hidden_layers=10**9)
    terabytes = 4 * sum(weight.numel() for weight in layer.parameters()) / 1000
    with pytest.raises(abele.AbeleError, match=f"needs {terabytes:.2f} TB"):
        abele.load(tmp_path, quantize=False)


def test_a_refusal_costs_no_cached_model(folder, cache, monkeypatch):
    abele.load(folder)
    monkeypatch.setattr(_memory, "_WORTH_ASKING", 0)
    monkeypatch.setattr(_memory, "_least_room", lambda: (20e3, "here"))
    with pytest.raises(abele.AbeleError, match="2 layers in 4 bits"):
        abele.load(folder)
    assert list(cache.glob("models/*/*/weights.safetensors"))


@pytest.mark.parametrize("end", [4, 4 * 10**12])
def test_a_header_that_claims_terabytes(folder, end):
    header = json.dumps({"x": {"dtype": "F32", "shape": [10**6, 10**6], "data_offsets": [0, end]}}).encode()
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(10**5))
    with pytest.raises(abele.AbeleError, match="claims 4.00 TB, and has 0.10 MB"):
        abele.load(folder)


def test_a_long_reply_or_window(long_model):
    model = abele.load(long_model, progress=never_compile)
    with pytest.raises(abele.AbeleError, match=f"A cache for 1,000,000 tokens .* {SIZES}"):
        model.generate("Hi", max_tokens=10**6)
    with pytest.raises(abele.AbeleError, match=f"A pass over 50,000 tokens {SIZES}"):
        model.evaluate("word " * 10_000, context=50_000)


def test_a_huge_prompt_is_not_tokenised(folder):
    with pytest.raises(abele.AbeleError, match=r"too long: it has \d+ characters"):
        abele.load(folder).generate("word " * 10**6)


def test_calibration_and_training_leave_nothing_behind(long_model, tmp_path):
    (tmp_path / "text.txt").write_text(text := "word " * 10_000)
    with pytest.raises(abele.AbeleError, match=f"Calibrating on 50,000 tokens {SIZES}"):
        abele.quantize(long_model, tmp_path / "result", calibration=text, context=25_000)
    with pytest.raises(abele.AbeleError, match=f"windows of 20,000 tokens {SIZES}"):
        abele.finetune(tmp_path / "text.txt", model=long_model, output=tmp_path / "result", context=20_000)
    assert not (tmp_path / "result").exists()


def test_the_command_ends_with_one_message_for_a_huge_text(tmp_path, monkeypatch):
    (tmp_path / "text.txt").touch()
    os.truncate(tmp_path / "text.txt", 10**8)
    monkeypatch.setattr(sys, "argv", ["abele", "evaluate", str(tmp_path / "text.txt")])
    with pytest.raises(SystemExit, match=f"^abele: Reading .*text.txt {SIZES}"):
        main()
