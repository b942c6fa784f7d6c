import logging
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import popxl
import popxl_addons as addons
from popxl_addons import _checkout, utils


def test_ordered_dict():
    entries = addons.OrderedDict[str, int](b=1, a=2)
    assert (entries.idx(0), entries.idx(-1)) == (1, 2)
    assert repr(entries) == "{\nb: 1,\na: 2,\n}"


def test_weights_dict_checks_each_write():
    ir = popxl.Ir(2)
    with ir.main_graph:
        v = popxl.variable(np.zeros((2, 3), np.float16), replica_grouping=ir.replica_grouping(group_size=1))
        addons.host_store(v)
    weights = addons.WeightsDict([(v, torch.ones(2, 3, dtype=torch.float16))])
    assert not isinstance(weights, dict) and list(weights) == [v]
    with pytest.raises(ValueError, match="dtype float32"):
        weights[v] = np.ones((2, 3), np.float32)
    with pytest.raises(ValueError, match=r"shape \(3,\)"):
        addons.WeightsDict({v: np.ones(3, np.float16)})
    session = popxl.Session(ir, "ipu_model")
    session.write_variables_data(weights)
    np.testing.assert_array_equal(session.get_tensor_data(v), np.ones((2, 3)))
    del weights[v]
    assert len(weights) == 0


def test_timer_logs_and_reports_to_an_active_run(caplog, monkeypatch):
    run = SimpleNamespace(summary={})
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(run=run))
    with caplog.at_level(logging.INFO), addons.timer("Load Data"):
        assert caplog.messages == ["Starting Load Data"]
    assert re.fullmatch(r"Load Data duration: \d+\.\d\d mins", caplog.messages[1])
    with addons.timer("Quiet", log_to_wandb=False), addons.timer():
        pass
    assert list(run.summary) == ["load_data_mins"]


def test_small_helpers():
    class Child(dict):
        def get(self): ...

    assert utils.suffix_graph_name("a_subgraph(3)_bwd_subgraph(12)", "x") == "a_bwd_x"
    assert utils.duplicate_items("abcbaa") == ["a", "b"]
    assert utils.overrides(Child, dict, "get") and not utils.overrides(Child, dict, "pop")


def test_git_commit_follows_the_working_directory(tmp_path, monkeypatch):
    def git(*args):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.run(["git", *identity, *args], check=True, capture_output=True, text=True).stdout

    def commit():
        _checkout.commit.cache_clear()
        return addons.GIT_COMMIT

    # A git hook that runs the tests points these at the real checkout.
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    monkeypatch.chdir(tmp_path)
    assert commit() is None
    git("init")
    git("commit", "--allow-empty", "--no-gpg-sign", "-m", "First")
    assert commit() == git("log", "--format=%H")[:7]
    monkeypatch.setenv("PATH", str(tmp_path))
    assert commit() is None
