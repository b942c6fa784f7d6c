"""From options and a scheduler's environment to the instances to start."""

import pytest

from abele import AbeleError
from abele.launcher.job import Job, plan

SLURM = {
    "SLURM_JOB_ID": "4097",
    "SLURM_STEP_NODELIST": "node[03-04]",
    "SLURM_NTASKS": "4",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_PROCID": "3",
    "SLURM_LOCALID": "1",
}
OPEN_MPI = {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_LOCAL_RANK": "0"}


def set_all(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def test_one_machine_uses_loopback():
    job = plan(2, None, None, None)
    assert (job.replicas, list(job.here)) == (2, [0, 1])
    assert job.coordinator.startswith("127.0.0.1:")


def test_a_host_starts_only_its_instance():
    assert plan(2, 8, "[fd00::1]:99", 1) == Job(2, 8, "[fd00::1]:99", {1: None})


def test_slurm(monkeypatch):
    set_all(monkeypatch, SLURM)
    job = plan(None, 8, None, None)
    assert (job.instances, job.here, job.coordinator.partition(":")[0]) == (4, {3: 1}, "node03")
    with pytest.raises(AbeleError, match="started 4 tasks"):
        plan(2, None, None, None)


def test_open_mpi(monkeypatch):
    set_all(monkeypatch, OPEN_MPI)
    assert plan(None, None, "first:99", None) == Job(2, 2, "first:99", {1: 0})
    with pytest.raises(AbeleError, match="does not name its first host"):
        plan(None, None, None, None)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("a,b[1-2]", "a"), ("n[7]", "n7"), ("n[03,07-09],b", "n03"), ("r[1-2]n[5-8]-ib", "r1n5-ib")],
)
def test_slurm_meets_at_its_first_node(monkeypatch, nodes, first):
    set_all(monkeypatch, SLURM | {"SLURM_STEP_NODELIST": nodes})
    assert plan(None, None, None, None).coordinator == f"{first}:61441"


@pytest.mark.parametrize(
    ("addresses", "first"),
    [
        ("tcp://192.0.2.7", "192.0.2.7"),
        ("tcp://192.0.2.7,192.0.2.8", "192.0.2.7"),
        ("tcp6://[2001:db8::7,2001:db8::8]", "[2001:db8::7]"),
    ],
)
def test_open_mpi_meets_where_mpirun_is(monkeypatch, addresses, first):
    set_all(monkeypatch, OPEN_MPI | {"OMPI_MCA_orte_hnp_uri": f"8192.0;{addresses}:5000"})
    assert plan(None, None, None, None).coordinator == f"{first}:61442"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((2, 3, None, None), "3 replicas cannot be shared equally by 2"),
        ((1000, None, None, None), "at most 256"),
        ((2, None, "first:99", None), "give all of"),
        ((2, None, None, 1), "give all of"),
        ((2, None, "first:99", 2), "below 2"),
        *(((2, None, address, 0), "HOST:PORT") for address in ("first", "first:x", ":99", "first:70000")),
    ],
)
def test_refusals(options, message):
    with pytest.raises(AbeleError, match=message):
        plan(*options)
