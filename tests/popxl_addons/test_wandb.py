"""Weights & Biases, in its offline mode."""

import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import popxl
import popxl_addons as addons


@pytest.fixture(scope="module")
def offline_run(tmp_path_factory):
    home = tmp_path_factory.mktemp("wandb")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
            patch.setenv(f"WANDB_{name}", str(home))
        wandb = pytest.importorskip("wandb")
        settings = wandb.Settings(console="off", silent=True, x_disable_stats=True, x_disable_meta=True)
        with wandb.init(settings=settings) as run:
            yield run
        wandb.teardown()


def session_holding(data):
    ir = popxl.Ir()
    with ir.main_graph:
        weight = popxl.variable(data)
        addons.host_store(weight)
    return addons.TaskSession([], [], addons.NamedTensors.from_dict({"fc.w": weight}), ir=ir)


def test_a_timer_sets_the_summary(offline_run):
    with addons.timer("Data Loading"), addons.timer("Unreported", log_to_wandb=False):
        pass
    assert offline_run.summary["data_loading_mins"] >= 0
    assert offline_run.summary.get("unreported_mins") is None


def test_histograms_leave_out_and_count_what_is_not_finite(offline_run):
    session = session_holding(np.float16([-60000, 1, 60000, np.inf, np.nan]))
    session.wandb_variable_histograms(step=3)
    session.wandb_histogram("broken", 3, np.float32([np.nan]))
    session.wandb_histogram("float8", 3, popxl.utils.to_numpy([1.0, 2.0, 1e9], popxl.float8_143))
    offline_run.log({}, step=3, commit=True)
    summary = offline_run.summary
    assert [summary[f"{name}:not_finite"] for name in ("fc.w", "broken", "float8")] == [2, 1, 1]
    histogram = summary["fc.w:histogram"]
    assert (sum(histogram["values"]), histogram["bins"][0], histogram["bins"][-1]) == (3, -60000, 60000)


def test_a_checkpoint_is_an_artifact_that_loads_again(offline_run, monkeypatch, tmp_path):
    logged, log_artifact = [], offline_run.log_artifact
    monkeypatch.setattr(offline_run, "log_artifact", lambda artifact: logged.append(log_artifact(artifact)))
    session_holding(np.float32([1, 2])).save_checkpoint("wandb://trained")
    (artifact,) = logged
    entries = artifact.manifest.entries
    assert (artifact.name, artifact.type) == ("trained", "checkpoints")
    assert {"model/fc.w.npz", "session_info.json"} <= set(entries)

    # Nothing can be fetched offline, so the files staged for upload stand in for the download.
    (tmp_path / "model").mkdir()
    for name, entry in entries.items():
        (tmp_path / name).write_bytes(Path(entry.local_path).read_bytes())
    stored = {("trained:latest", "checkpoints"): SimpleNamespace(download=lambda: str(tmp_path))}
    monkeypatch.setattr(offline_run, "use_artifact", lambda name, type: stored[name, type])
    session = session_holding(np.float32([0, 0]))
    session.load_checkpoint("wandb://trained")
    np.testing.assert_array_equal(session.get_named_tensors_data().fc.w, [1, 2])


def test_without_the_package_only_explicit_reports_fail(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with addons.timer("Compiling"):
        session = session_holding(np.float32([1]))
    with pytest.raises(RuntimeError, match=r"wandb\.init"):
        session.save_checkpoint("wandb://trained")
