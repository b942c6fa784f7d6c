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


@pytest.mark.parametrize("adapter", [None, HERE / "adapter-1"], ids=["model-1", "adapter-1"])
def test_a_quantised_model_and_its_adapter_give_the_same_logits(adapter, tmp_path, monkeypatch):
    monkeypatch.setenv("ABELE_CACHE_DIR", str(tmp_path))
    expected = json.loads(((adapter or HERE / "model-1") / "expected.json").read_text())
    logits = abele.load(HERE / "model-1", adapter=adapter).logits(expected["tokens"])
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
