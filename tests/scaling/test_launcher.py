"""`abele run`, with real processes on the loopback interface."""

import os
import re
import signal
import subprocess

import pytest

from tests.scaling.processes import PATIENCE, command, environment, python

FAULTS = ["-m", "tests.scaling.faults"]


def assert_ended(output):
    for process_id in re.findall(r"running (\d+)", output):
        with pytest.raises(ProcessLookupError):
            os.kill(int(process_id), 0)


def test_instances_share_collectives_variables_and_remote_buffers():
    process = python("-m", "tests.scaling.checks", 6, devices=2, instances=2)
    assert sorted(process.stdout.splitlines()) == ["[0] checked on 2 devices", "[1] checked on 2 devices"]
    assert set(re.findall(r"\[(\d)\] odd \(replica (\d)\)", process.stderr)) == {
        ("0", "1"),
        ("1", "3"),
        ("1", "5"),
    }


def test_a_script_gets_its_arguments_its_input_and_its_replicas(tmp_path):
    (tmp_path / "beside.py").write_text("import popxl\nreplicas = popxl.Ir('popdist').replication_factor")
    (tmp_path / "a b.py").write_text(
        "import sys, beside\nprint(beside.replicas, sys.argv[1:], input(), end='')"
    )
    process = python("--replicas", 3, tmp_path / "a b.py", "--replicas", "$x", instances=1, stdin="typed\n")
    assert process.stdout == "[0] 3 ['--replicas', '$x'] typed\n"


def test_instances_that_differ_are_told_and_an_exception_ends_all():
    process = python(*FAULTS, "raise", instances=2, succeeds=False)
    for label in ("[0] ", "[1] "):
        told = "".join(line for line in process.stdout.splitlines() if line.startswith(label))
        assert len(set(re.findall(r"is about to compile program (\w+)", told))) == 2
        assert re.search(r"instance 0 is about to run.*instance 1 is about to fetch", told)
        assert "The instances gave different values for t" in told
    assert process.stderr.endswith("[1] KeyError: 'on purpose'\nabele: instance 1 failed with status 1.\n")
    assert_ended(process.stdout)


def test_a_killed_instance_ends_all():
    process = python(*FAULTS, "die", instances=2, succeeds=False)
    assert process.stderr.endswith("abele: instance 1 was killed by signal 9.\n")
    assert_ended(process.stdout)


def test_ctrl_c_leaves_no_process():
    arguments = command(*FAULTS, "none", instances=2)
    with subprocess.Popen(arguments, env=environment(), stdout=subprocess.PIPE, text=True) as launcher:
        started = launcher.stdout.readline() + launcher.stdout.readline()
        launcher.send_signal(signal.SIGINT)
        assert launcher.wait(PATIENCE) == 130
    assert started.count("running") == 2
    assert_ended(started)
