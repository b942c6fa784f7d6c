"""A short seeded search. `campaign.py` runs a long one."""

import pytest

from tests.random_programs.search import PROGRAMS_PER_SESSION, run_session

# Random programs are full of updates that nothing reads.
pytestmark = pytest.mark.filterwarnings("ignore:The update of .* is lost")


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("check", ["state", "straight"])
def test_state_agrees_with_the_interpreter(check, seed):
    assert len(run_session(check, seed)) == PROGRAMS_PER_SESSION


def test_state_agrees_when_fully_optimised():
    assert len(run_session("state", seed=7, replicas=2, quick=False)) == PROGRAMS_PER_SESSION


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("check", ["fused", "dense"])
def test_compressed_and_dense_matrices_agree_with_the_interpreter(check, replicas):
    assert len(run_session(check, seed=replicas, replicas=replicas)) == PROGRAMS_PER_SESSION


@pytest.mark.parametrize(
    ("check", "replicas"),
    [
        ("gradient", 1),
        ("gradient", 2),
        ("recomputed", 2),
        ("serialised", 2),
        ("recomputed_and_overlapped", 1),
    ],
)
def test_gradients_agree_with_finite_differences(check, replicas):
    assert len(run_session(check, seed=replicas, replicas=replicas)) == PROGRAMS_PER_SESSION
