"""`abele.quantize` and `Model.evaluate`."""

import json

import numpy as np
import pytest
import torch

import abele
from tests.abele.small_models import logits_of, make_model, make_tokenizer

SENTENCE = "the tide turned and every boat swung round on its chain while gulls rose over the grey water"
TEXT = " ".join(np.random.default_rng(0).choice(SENTENCE.split(), 700))


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_more_care_loses_less(tmp_path, kind):
    tokens = make_tokenizer().encode(TEXT[-200:])
    expected = logits_of(make_model(tmp_path / "float", kind), tokens)
    searched = abele.quantize(tmp_path / "float", tmp_path / "searched")
    calibrated = abele.quantize(tmp_path / "float", tmp_path / "calibrated", calibration=TEXT, windows=12)

    models = (abele.load(tmp_path / name) for name in ("float", "searched", "calibrated"))
    min_max, search, gptq = (np.linalg.norm(model.logits(tokens) - expected) for model in models)
    assert gptq < 0.7 * min(search, min_max)
    assert (searched.method, calibrated.method) == ("range-search", "gptq")
    assert {"embedding", "layers.0", "layers.1"} <= {layer.name for layer in calibrated.layers}
    assert all(0 < layer.error < 0.2 for layer in searched.layers + calibrated.layers)
    record = json.loads((tmp_path / "calibrated" / "abele.json").read_text())
    assert (record["method"], record["calibration"]["windows"], record["calibration"]["context"]) == (
        "gptq",
        12,
        200,
    )


def test_the_group_size_sets_the_size(folder, tmp_path):
    (tmp_path / "empty").mkdir()
    report = abele.quantize(folder, tmp_path / "empty", group_size=16)
    matrices = 64 * (128 + 64 + 256 + 128)
    assert report.layers[1].weight_bytes == matrices // 2 + matrices // 16 * 4 + 2 * 64 * 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"group_size": 48}, "q_proj.weight has 64 inputs, .* groups of 48"),
        ({"group_size": 2}, "multiple of 4"),
        ({"calibration": "Too short."}, "too little text: 10 tokens, where one window needs 200"),
        ({"calibration": TEXT, "context": 201}, "from 2 to 200"),
        ({"calibration": TEXT, "windows": 0}, "At least one window"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(folder, tmp_path, arguments, message):
    with pytest.raises(abele.AbeleError, match=message):
        abele.quantize(folder, tmp_path / "out", **arguments)
    assert [path.name for path in tmp_path.iterdir()] == ["small"]


def test_nothing_is_overwritten_or_quantised_twice(folder, tmp_path):
    abele.quantize(folder, tmp_path / "once")
    for taken in (folder, folder / "config.json", tmp_path / "once"):
        with pytest.raises(abele.AbeleError, match="already holds something"):
            abele.quantize(folder, taken)
    with pytest.raises(abele.AbeleError, match="only quantised weights"):
        abele.quantize(tmp_path / "once", tmp_path / "twice")


@torch.no_grad()
def test_perplexity_is_that_of_transformers_on_whole_windows(tmp_path):
    reference = make_model(tmp_path)
    windows = torch.tensor(make_tokenizer().encode(TEXT[:160])[:150]).reshape(3, 50)
    model = abele.load(tmp_path, quantize=False)
    for most, used in ((None, 3), (2, 2), (9, 3)):
        result = model.evaluate(TEXT[:160], context=50, windows=most)
        expected = reference(windows[:used], labels=windows[:used]).loss.exp().item()
        assert (result.windows, result.bits_per_weight) == (used, 32)
        assert result.perplexity == pytest.approx(expected, rel=1e-5)
