"""Files that released versions wrote, which every later version must open. Never make them again.

Each `expected.json` holds logits that transformers and PEFT gave for the same weights.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import abele
import popxl
import popxl_addons as addons
from abele.finetuning.output import STATE, claimed
from abele.finetuning.trainer import State

HERE = Path(__file__).parent


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("is_adapted", [False, True])
def test_a_quantised_model_and_its_adapter_give_the_same_logits(version, is_adapted, tmp_path, monkeypatch):
    monkeypatch.setenv("ABELE_CACHE_DIR", str(tmp_path))
    model, adapter = HERE / f"model-{version}", HERE / f"adapter-{version}" if is_adapted else None
    expected = json.loads(((adapter or model) / "expected.json").read_text())
    logits = abele.load(model, adapter=adapter).logits(expected["tokens"])
    np.testing.assert_allclose(logits[-1, :32], expected["logits"], atol=1e-4)


def test_a_training_state_resumes_with_its_arrays(tmp_path):
    expected = safetensors.numpy.load_file(HERE / "adapter-1" / STATE)
    with claimed(shutil.copytree(HERE / "adapter-1", tmp_path / "run")) as output:
        run = output.resume({"rank": 2, "alpha": 4}, State.from_arrays(0, expected), lambda old: old)
    np.testing.assert_equal(run.state.arrays(), expected)
    assert run.state.step == len(run.losses) > 0


def test_a_run_on_a_float_model_goes_on_but_not_on_another(tmp_path, monkeypatch):
    monkeypatch.setenv("ABELE_CACHE_DIR", str(tmp_path / "cache"))
    home = shutil.copytree(HERE / "run-1", tmp_path / "run")

    def resume(model):
        return abele.finetune(home / "text.txt", model=model, output=home / "adapter", steps=3, rank=1)

    with pytest.raises(abele.AbeleError, match="different model weights"):
        resume(HERE / "model-1")
    report = resume(home / "model")
    assert (report.resumed_from, report.losses[:2]) == (2, [6.277984619140625, 5.751008033752441])


def test_a_run_of_version_2_goes_on(tmp_path, monkeypatch):
    monkeypatch.setenv("ABELE_CACHE_DIR", str(tmp_path / "cache"))
    output = shutil.copytree(HERE / "adapter-2", tmp_path / "adapter")
    settings = {"model": HERE / "model-2", "steps": 3, "rank": 1, "learning_rate": 0.02}
    report = abele.finetune(HERE / "run-1" / "text.txt", output=output, **settings)
    assert (report.resumed_from, report.losses[:2]) == (2, [6.6844353675842285, 6.549597263336182])


def test_a_checkpoint_gives_its_values_and_its_step():
    ir = popxl.Ir()
    with ir.main_graph:
        weight, count = popxl.variable(np.zeros((2, 3), np.float16)), popxl.variable(0)
        count += 1
    state = addons.NamedTensors.from_dict({"layer.weight": weight, "count": count})
    session = addons.TaskSession([], [], state, ir=ir)
    session.load_checkpoint(str(HERE / "checkpoint-1"), report_missing="error")
    assert session.get_tensor_data(weight).tolist() == [[0, 0.5, 1], [1.5, 2, 2.5]]
    assert (session.get_tensor_data(count), session.session_state["steps"]) == (3, 3)
