"""`abele.quantize`, the first start, and `abele quantize`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import abele
from abele._progress import silent
from abele.checkpoints.opening import open_checkpoint, open_float
from abele.quantization import default, writing
from abele.weights.formats import GGUF_FORMATS
from tests.abele.adapters import with_quantised_weights
from tests.abele.architectures.test_families import FAMILIES
from tests.abele.small_models import logits_of, make_model, make_tokenizer

SENTENCE = "the tide turned and every boat swung round on its chain while gulls rose over the grey water"
TEXT = " ".join(np.random.default_rng(0).choice(SENTENCE.split(), 700))
TOKENS = make_tokenizer().encode(TEXT[-64:])
# The same sizes share their compiled programs.
SHORT = {"windows": 16, "context": 64}


def distance(folder, reference):
    """From the logits of transformers' float model to those of the same with the weights in `folder`."""
    rounded = with_quantised_weights(type(reference)(reference.config).eval(), folder)
    return np.linalg.norm(logits_of(rounded, TOKENS) - logits_of(reference, TOKENS))


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_a_text_helps_and_so_do_more_bits(small, tmp_path):
    folder, reference = small
    written = abele.quantize(folder, tmp_path / "written", **SHORT)
    given = abele.quantize(folder, tmp_path / "given", calibration=TEXT, windows=32, context=64)
    fewer, more = (abele.quantize(folder, tmp_path / f"{n}", bits=n, **SHORT) for n in (3.5, 6))
    distances = [distance(report.folder, reference) for report in (fewer, written, given, more)]
    assert distances == sorted(distances, reverse=True)
    assert (fewer.bits_per_weight, more.bits_per_weight) == pytest.approx((3.45, 5.95), abs=0.05)
    assert [layer.name for layer in given.layers] == ["embedding", "layers.0", "layers.1", "head"]
    assert all(0 < layer.error < 0.2 for layer in written.layers + given.layers)
    record = json.loads((tmp_path / "given" / "abele.json").read_text())
    details = record["calibration"]
    assert (record["method"], details["windows"], details["context"]) == ("gptq", 32, 64)


def test_a_size_bounds_the_whole_folder(small, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    abele.quantize(small[0], "~/sized", size="0.1 mb", **SHORT)
    assert 85_000 < sum(map(len, contents(tmp_path / "sized").values())) <= 100_000


def test_the_group_size_sets_the_size(small, tmp_path):
    (tmp_path / "empty").mkdir()
    report = abele.quantize(small[0], tmp_path / "empty", group_size=16, **SHORT)
    matrices = 64 * (128 + 64 + 256 + 128)
    assert report.layers[1].weight_bytes == matrices // 2 + matrices // 16 * 4 + 2 * 64 * 4


def test_gguf_gets_only_its_own_types(small, tmp_path):
    model = open_checkpoint(abele.quantize(small[0], tmp_path / "out", format="gguf", **SHORT).folder, silent)
    matrices = [spec for spec in model.architecture.weights.values() if spec.is_matrix]
    assert {model.weights.layout(spec).segments[0].format for spec in matrices} <= set(GGUF_FORMATS.values())


class Interrupter:
    """Notes the progress, and interrupts the work when a stage is partly done."""

    def __init__(self, stage=None):
        self.stage, self.seen = stage, []

    def __call__(self, stage, done):
        self.seen.append((stage, done))
        if stage == self.stage and done > 0.3:
            raise KeyboardInterrupt


def test_interrupted_work_goes_on_to_the_same_result(small, tmp_path):
    expected = contents(abele.quantize(small[0], tmp_path / "whole", **SHORT).folder)
    target, resumed = tmp_path / "resumed", Interrupter()
    for settings, stage in (({"bits": 7}, "Quantising"), ({}, "Measuring sensitivity"), ({}, "Quantising")):
        with pytest.raises(KeyboardInterrupt):
            abele.quantize(small[0], target, **SHORT, **settings, progress=Interrupter(stage))
        assert not target.exists()
    # As a kill leaves a file.
    (tmp_path / ".resumed.unfinished" / "layer-1").write_bytes(b"\x10\0\0")
    abele.quantize(small[0], target, **SHORT, progress=resumed)
    assert resumed.seen == [("Quantising", 1 / 3), ("Quantising", 2 / 3)]
    assert contents(target) == expected
    assert sorted(path.name for path in tmp_path.iterdir()) == ["resumed", "whole"]


def test_the_first_start_calibrates_unless_the_model_is_tiny(small, tmp_path, monkeypatch):
    model = open_float(str(small[0]), silent)
    default.save(model, tmp_path / "tiny", silent)
    monkeypatch.setattr(default, "_FEWEST_CALIBRATED", 0)
    monkeypatch.setattr(default, "LONGEST_SEQUENCE", 64)
    default.save(model, tmp_path / "large", silent)
    methods = [
        json.loads((tmp_path / name / "abele.json").read_text())["method"] for name in ("tiny", "large")
    ]
    assert methods == ["range-search", "gptq"]


def test_the_model_continues_each_opening_or_else_they_stand_alone(small, tmp_path, monkeypatch):
    model, tokenizer = open_float(str(small[0]), silent), make_tokenizer()
    text = writing.write_text(model, 16, 64, tmp_path / "draft", lambda done: None)
    assert tokenizer.decode(text[0]).startswith("<s>") and "[assistant]" in tokenizer.decode(text[0])
    assert tokenizer.decode(text[1]).startswith("The Battle of Lepanto was a nava")
    logits = np.stack([logits_of(small[1], row.tolist()) for row in text])[:, 33:-1]
    drawn = np.take_along_axis(logits, text[:, 34:, None], axis=-1)
    assert drawn.mean() > logits.mean() + 0.8 * logits.var(axis=-1).mean()

    def refuse(*arguments):
        raise MemoryError

    monkeypatch.setattr(writing, "require_memory", refuse)
    alone = writing.write_text(model, 2, 64, tmp_path / "draft", lambda done: None)
    assert "The Battle of Lepanto" in tokenizer.decode(alone.ravel())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"group_size": 48}, "q_proj.weight has 64 inputs, .* groups of 48"),
        ({"group_size": 2}, "multiple of 4"),
        ({"group_size": 8, "bits": 4}, "16 or a multiple of 32"),
        ({"group_size": 32, "format": "gguf"}, "take no group size"),
        ({"format": "awq"}, "abele or gguf, not 'awq'"),
        ({"bits": 2}, r"does not fit in 2 bits a weight. It needs at least 2\.\d+ bits"),
        ({"bits": float("nan")}, "above 0 and at most 32"),
        ({"size": "20kB"}, "does not fit in a size of 20,000 bytes"),
        ({"size": "large"}, "like 200MB"),
        ({"size": "1GiB", "bits": 4}, "not both"),
        ({"calibration": "Too short."}, "too little text: 10 tokens, where one window needs 200"),
        ({"calibration": TEXT, "context": 201}, "from 2 to 200"),
        ({"windows": 0}, "At least one window"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(small, tmp_path, arguments, message):
    with pytest.raises(abele.AbeleError, match=message):
        abele.quantize(small[0], tmp_path / "out", **arguments)
    assert not list(tmp_path.iterdir())


def test_nothing_is_overwritten_or_quantised_twice(small, tmp_path):
    folder = shutil.copytree(small[0], tmp_path / "float")
    default.save(open_float(str(folder), silent), tmp_path / "once", silent)
    for taken in (folder, folder / "config.json", tmp_path / "once"):
        with pytest.raises(abele.AbeleError, match="already holds something"):
            abele.quantize(folder, taken)
    with pytest.raises(abele.AbeleError, match="only quantised weights"):
        abele.quantize(tmp_path / "once", tmp_path / "twice")


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind == "qwen3_moe" else pytest.mark.manual) for kind in FAMILIES]
)
def test_each_family_is_close_at_eight_bits_even_with_no_chat_template(tmp_path, kind):
    reference = make_model(tmp_path / "float", kind, **FAMILIES[kind] | {"num_hidden_layers": 2})
    (tmp_path / "float" / "chat_template.jinja").unlink()
    abele.quantize(tmp_path / "float", tmp_path / "out", bits=16, windows=2, context=12)
    expected = logits_of(reference, TOKENS)
    errors = np.linalg.norm(abele.load(tmp_path / "out").logits(TOKENS) - expected, axis=1)
    # A few tokens may take another expert.
    assert np.median(errors / np.linalg.norm(expected, axis=1)) < 0.06
