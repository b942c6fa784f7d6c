"""`abele run` with a lone script, as Graphcore's applications are started."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch

RUN = [sys.executable, "-m", "abele", "run"]


def abele_run(folder, *arguments, **variables):
    environment = os.environ | variables
    return subprocess.run(
        [*RUN, *arguments], cwd=folder, env=environment, capture_output=True, text=True, timeout=300
    )


@pytest.fixture
def run_text(tmp_path):
    def run_text(text, *arguments):
        (tmp_path / "script.py").write_text(textwrap.dedent(text))
        return abele_run(tmp_path, "script.py", *arguments)

    return run_text


def losses_in_torch():
    values = [torch.linspace(0.5, 1 + n / 10, 4).requires_grad_() for n in range(12)]
    groups = [{"params": values[::2], "lr": 0.01}, {"params": values[1::2], "lr": 0.02}]
    optimiser, losses = torch.optim.SGD(groups), []
    for _ in range(2):
        x = torch.linspace(-1, 1, 32).reshape(8, 4)
        for weight, bias in zip(values[::2], values[1::2], strict=True):
            x = x * weight + bias
        loss = -(x.softmax(-1)[range(8), torch.arange(8) % 4] + 1e-7).log().mean()
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(x, torch.arange(8) % 4).backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


def test_an_application_trains_beside_libraries_that_the_models_cannot_use(tmp_path):
    for library in ("tokenizers", "huggingface_hub", "safetensors", "jinja2"):
        (tmp_path / f"{library}.py").write_text("raise ImportError('too old')")
    application = Path(__file__).parent / "application"
    done = abele_run(application, "train.py", "--config", "tiny", PYTHONPATH=str(tmp_path))
    assert (done.returncode, done.stderr) == (0, "")
    greeting, losses = done.stdout.splitlines()
    assert greeting.startswith("SDK 3.4")
    np.testing.assert_allclose(json.loads(losses), losses_in_torch(), rtol=1e-4)


def test_dataclasses_follow_the_rule_of_python_3_10_in_workers_too(run_text):
    done = run_text("""
        import dataclasses, multiprocessing, sys

        @dataclasses.dataclass
        class Inner:
            size: int = 1

        @dataclasses.dataclass
        class Outer:
            inner: Inner = Inner(2)
            other: Inner = dataclasses.field(default=Inner(3), repr=False)

        if __name__ == "__main__":
            assert Outer().inner is Outer.inner is dataclasses.fields(Outer)[0].default
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(Outer), Outer().other, sys.argv)
            dataclasses.make_dataclass("Bad", [("items", list, [])])
    """, "--help", "-m")  # fmt: skip
    assert done.stdout == "Outer(inner=Inner(size=2)) Inner(size=3) ['script.py', '--help', '-m']\n"
    assert done.returncode == 1
    assert "mutable default <class 'list'>" in done.stderr
    assert done.stderr.splitlines()[1].endswith('script.py", line 17, in <module>')


@pytest.mark.parametrize(
    ("text", "status", "message"),
    [
        ("import cppimport; cppimport.imp('rotary')", 1, "custom op"),
        ("import examples_utils", 1, "docs/porting.md"),
        ("raise SystemExit(3)", 3, ""),
        ("raise KeyboardInterrupt", 130, "KeyboardInterrupt"),
    ],
)
def test_failures(run_text, tmp_path, text, status, message):
    (tmp_path / "cppimport.py").write_text("def imp(name): raise SystemExit('error: command gcc failed')")
    done = run_text(text)
    assert done.returncode == status
    assert message in done.stderr
    assert ("custom op" in done.stderr) == text.startswith("import")


@pytest.mark.manual
def test_a_slow_save_after_ctrl_c_is_not_killed(tmp_path):
    (tmp_path / "script.py").write_text(
        "import time\ntry:\n print('ready'); time.sleep(60)\n"
        "except KeyboardInterrupt:\n time.sleep(7); print('saved')"
    )
    command = [*RUN, "--instances", "1", tmp_path / "script.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
        assert launcher.stdout.readline() == "[0] ready\n"
        launcher.send_signal(signal.SIGINT)
        assert launcher.stdout.read() == "[0] saved\n"
