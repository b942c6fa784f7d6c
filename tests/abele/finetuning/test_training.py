"""Whole runs."""

import json
import os
import sys
from dataclasses import replace

import numpy as np
import peft
import pytest
import safetensors.numpy
import torch

import abele
from abele.cli import main
from abele.finetuning.output import claimed
from abele.finetuning.trainer import Trainer
from tests.abele.adapters import TEXT, chat, json_lines, with_quantised_weights
from tests.abele.small_models import logits_of, make_model, make_tokenizer

STATE = "training_state.safetensors"


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A model, a text, and a cache that the tests share so that programs compile once."""
    home = tmp_path_factory.mktemp("finetuning")
    make_model(home / "model")
    (home / "text.txt").write_text(TEXT)
    return home


@pytest.fixture(scope="module")
def train(home):
    def train(output, data=home / "text.txt", **settings):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("ABELE_CACHE_DIR", str(home / "cache"))
            return abele.finetune(data, output=output, **{"model": home / "model"} | settings)

    return train


@pytest.fixture(scope="module")
def finished(home, train):
    return train(home / "finished")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_held_out_loss_falls_and_peft_agrees(home, finished, tmp_path):
    assert (finished.steps, len(finished.losses), finished.context) == (30, 30, 64)
    assert finished.held_out_loss < finished.initial_held_out_loss - 0.5
    tokens = make_tokenizer().encode(TEXT[-64:])
    batch = torch.tensor([tokens])
    base = with_quantised_weights(make_model(tmp_path), home / "model")
    assert finished.initial_held_out_loss == pytest.approx(base(batch, labels=batch).loss.item(), abs=1e-4)
    reference = peft.PeftModel.from_pretrained(base, finished.folder)
    assert finished.held_out_loss == pytest.approx(reference(batch, labels=batch).loss.item(), abs=1e-4)
    assert finished.parameters == sum(p.numel() for n, p in reference.named_parameters() if "lora_" in n)
    found = abele.load(home / "model", adapter=finished.folder).logits(tokens)
    np.testing.assert_allclose(found, logits_of(reference, tokens), atol=1e-4)


# Each save replaces the state, the weights and the configuration.
@pytest.mark.parametrize(("replacements", "saved"), [(0, 0), (3, 10), (7, 30)])
def test_a_run_killed_while_saving_resumes_exactly(home, train, finished, tmp_path, replacements, saved):
    allowed, rename = iter(range(replacements)), os.rename

    def replace_until_killed(source, target):
        if str(target).startswith(str(tmp_path)) and next(allowed, None) is None:
            os.truncate(source, 100)
            raise Killed
        rename(source, target)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(os, "rename", replace_until_killed)
        train(tmp_path)
    resumed = train(tmp_path)
    assert (resumed.resumed_from, resumed.losses) == (saved, finished.losses)
    found, expected = contents(tmp_path), contents(home / "finished")
    # The order of a safetensors file's metadata varies.
    np.testing.assert_equal(*(safetensors.numpy.load(files.pop(STATE)) for files in (found, expected)))
    assert found == expected


def test_a_run_can_be_extended(train, finished, tmp_path):
    train(tmp_path, steps=3)
    assert train(tmp_path, steps=7).losses == finished.losses[:7]


def test_a_resume_with_anything_changed_is_refused(home, train, finished, tmp_path):
    before = contents(home / "finished")
    (tmp_path / "other.txt").write_text(TEXT.replace("hen", "fox"))
    make_model(tmp_path / "other", seed=1)
    make_model(tmp_path / "turned", rope_parameters={"rope_theta": 500.0})
    for changes, message in [
        ({"data": tmp_path / "other.txt"}, "different data"),
        ({"model": tmp_path / "other"}, "different model weights"),
        ({"model": tmp_path / "turned"}, "different model settings"),
        ({"rank": 4}, "rank 8, not 4"),
        ({"learning_rate": 0.1}, "learning rate 0.0005, not 0.1"),
        ({"context": 32}, "context 64, not 32"),
        ({"seed": 1}, "seed 0, not 1"),
        ({"steps": 5}, "has taken 30 steps"),
    ]:
        with pytest.raises(abele.AbeleError, match=message):
            train(home / "finished", **changes)
    assert contents(home / "finished") == before


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("notes.txt", b"Mine", "already holds something"),
        ("adapter_config.json", b"{}", "already holds something"),
        (STATE, b"Mine", "is not a safetensors file"),
        (STATE, safetensors.numpy.save({}), "is not the state of a run"),
        (STATE, safetensors.numpy.save({}, {"format": "abele-training", "version": "3"}), "version '3'"),
        (STATE, safetensors.numpy.save({}, {"format": "abele-training", "version": "1"}), "be understood"),
    ],
    ids=range(6),
)
def test_a_folder_that_holds_something_else_is_left_alone(train, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(abele.AbeleError, match=message):
        train(tmp_path)
    with pytest.raises(abele.AbeleError, match="it is a file"):
        train(tmp_path / name)
    assert contents(tmp_path) == {name: content}


def test_two_runs_cannot_share_a_folder(train, tmp_path):
    with claimed(tmp_path), pytest.raises(abele.AbeleError, match="Another process"):
        train(tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"steps": 0}, "number of steps must be positive"),
        ({"rank": 10**9}, "rank can be at most"),
        ({"learning_rate": float("nan")}, "learning rate must be positive"),
        ({"replicas": 2, "batch_size": 3}, "cannot share a batch of 3"),
        ({"rank": 2.5}, "rank must be a whole number"),
        ({"seed": -1}, "seed cannot be negative"),
        ({"context": 1}, "from 2 to 200"),
        ({"data": "absent.txt"}, "Cannot read absent.txt"),
    ],
)
def test_bad_requests_leave_nothing_behind(train, tmp_path, settings, message):
    with pytest.raises(abele.AbeleError, match=message):
        train(tmp_path / "adapter", **settings)
    assert not (tmp_path / "adapter").exists()


def test_the_advice_after_diverging_can_be_followed(home, train, finished, tmp_path):
    with pytest.raises(abele.AbeleError, match="NaN or infinity. Run again with a lower learning rate"):
        train(tmp_path / "run", learning_rate=1e30, steps=5, save_every=1)
    if (tmp_path / "run").exists():
        assert np.isfinite(abele.load(adapter=tmp_path / "run").logits([1, 2, 3])).all()
    report = train(tmp_path / "run", steps=5)
    assert (report.resumed_from, report.losses) == (0, finished.losses[:5])


def test_weights_that_give_nan_never_replace_a_good_save(train, tmp_path, monkeypatch):
    train(tmp_path, steps=3)
    good, state_of = contents(tmp_path)["adapter_model.safetensors"], Trainer.state

    def finite_but_overflowing(trainer):
        state = state_of(trainer)
        return replace(state, adapter={name: np.full_like(x, 1e30) for name, x in state.adapter.items()})

    with monkeypatch.context() as patch, pytest.raises(abele.AbeleError, match="Step 4 gave NaN"):
        patch.setattr(Trainer, "state", finite_but_overflowing)
        train(tmp_path, steps=4)
    assert contents(tmp_path)["adapter_model.safetensors"] == good
    assert train(tmp_path, steps=4, learning_rate=1e-4).resumed_from == 3


def test_a_run_that_is_stopped_before_its_first_save_leaves_no_adapter(train, tmp_path):
    def stop(step, last, loss):
        raise Killed

    with pytest.raises(Killed):
        train(tmp_path / "run", on_step=stop)
    assert not (tmp_path / "run").exists()


def test_numpy_numbers_are_numbers(train, finished, tmp_path):
    numbers = {
        "rank": np.int64(8),
        "alpha": np.float32(16),
        "learning_rate": np.float64(5e-4),
        "seed": np.uint8(0),
    }
    assert train(tmp_path, steps=np.int32(2), context=np.int64(64), **numbers).losses == finished.losses[:2]


def test_the_commands_train_on_chats_and_use_the_adapter(home, tmp_path, monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(
            sys, "argv", ["abele", *map(str, arguments), "--model", str(home / "model"), "--json"]
        )
        with pytest.raises(SystemExit) as ended:
            main()
        assert not ended.value.code
        printed, logged = capsys.readouterr()
        return json.loads(printed), logged

    data, adapter = tmp_path / "chats.jsonl", tmp_path / "adapter"
    data.write_text(json_lines(chat(f"Is it {n}?", "Yes") for n in range(12)))
    report, logged = run("finetune", data, "--output", adapter, "--steps", 40, "--learning-rate", 0.01)
    assert report["held_out_loss"] < 0.5 < report["initial_held_out_loss"]
    assert "Step 40 of 40: training loss" in logged
    assert run("generate", "Is it 5?", "--adapter", adapter, "--temperature", 0)[0]["text"] == " Yes"
    expected = abele.load(home / "model", adapter=adapter, int8_activations=True).evaluate(TEXT)
    assert run("evaluate", home / "text.txt", "--adapter", adapter)[0]["loss"] == expected.loss
