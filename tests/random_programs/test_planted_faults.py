"""The search can fail: it finds each of these faults in lowering."""

import dataclasses

import pytest

from popxl._compiler.scope import Scope
from popxl._compiler.storage import Storage
from popxl.ops import loops
from tests.random_programs.search import run_session

# Random programs are full of updates that nothing reads.
pytestmark = pytest.mark.filterwarnings("ignore:The update of .* is lost")


def views_go_stale(monkeypatch):
    monkeypatch.setattr(Storage, "_outdate_windows", staticmethod(lambda changed: None))


def branches_not_taken_store(monkeypatch):
    store_entry = Scope.store_entry
    monkeypatch.setattr(
        Scope, "store_entry", lambda scope, *args: store_entry(dataclasses.replace(scope, active=None), *args)
    )


def loops_forget_writes_by_reference(monkeypatch):
    monkeypatch.setattr(loops, "LOOP", dataclasses.replace(loops.LOOP, modifies=lambda op, effects: []))
    monkeypatch.setattr(loops, "_modifies", lambda op, effects: [])


@pytest.mark.parametrize(
    "plant", [views_go_stale, branches_not_taken_store, loops_forget_writes_by_reference]
)
def test_a_planted_fault_is_found(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match="Arrays are not equal"):
        for seed in range(20):
            run_session("state", seed, replicas=2)
