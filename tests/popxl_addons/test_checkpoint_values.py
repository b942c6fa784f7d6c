"""A checkpoint holds the latest values, gives them back, and costs the user nothing else."""

import json
import signal

import numpy as np
import pytest

import popxl
import popxl_addons as addons
from popxl import ops
from popxl._runtime import parking
from popxl_addons.task_session import initialise_memmap_dir_from_checkpoint
from tests.popxl_addons.checkpointing import counting_session, listing, set_generation


def saved(directory, name="b"):
    with np.load(directory / "model" / f"{name}.npz") as archive:
        return archive[name].max(), json.loads((directory / "session_info.json").read_text())["steps"]


def counting(make, replicas=1, frozen=(), **options):
    """A session whose runs add one to each variable that `make` gives, apart from the `frozen`."""
    ir = popxl.Ir(replicas)
    with ir.main_graph:
        variables = make()
        for name, variable in variables.items():
            ops.identity(variable) if name in frozen else ops.add_(variable, popxl.constant(1.0))
    state = addons.NamedTensors.from_dict(variables)
    return addons.TaskSession([], [], state, ir=ir, device_desc="ipu_model", **options)


def mapped(path, mode="r+", size=6):
    np.zeros(size, np.float32).tofile(path)
    return np.memmap(path, np.float32, mode)


def values(session):
    return {name: array.max() for name, array in session.get_named_tensors_data().to_dict().items()}


def test_a_save_after_ctrl_c_has_the_last_step(tmp_path):
    session = counting_session()
    with pytest.raises(KeyboardInterrupt), session:
        session.run()
        session.save_checkpoint(tmp_path / "first")
        for _ in range(9):
            session.run()
        raise KeyboardInterrupt
    session.save_checkpoint(tmp_path / "last")
    assert saved(tmp_path / "last") == (10, 10)


@pytest.mark.parametrize("cached", [False, True])
def test_a_save_in_a_signal_s_handler_has_as_many_steps_as_its_values(tmp_path, cached):
    def make():
        return counting(lambda: {"b": popxl.variable(0.0)}, cache=tmp_path / "cache" if cached else None)

    def save(*_):
        session.save_checkpoint(tmp_path / "saved")
        found.append(saved(tmp_path / "saved"))

    session, found = (make() and make()) if cached else make(), []
    handlers = {signal.SIGUSR1: save, signal.SIGVTALRM: lambda *_: signal.raise_signal(signal.SIGUSR1)}
    previous = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        with session:
            for count in range(20):
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
                while len(found) == count:
                    session.run()
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        for number, handler in previous.items():
            signal.signal(number, handler)
    assert all(value == steps for value, steps in found)
    assert values(session) == {"b": session.session_state["steps"]}


def test_values_that_were_let_go_are_not_saved_or_copied(tmp_path):
    session = counting_session()
    session.weights_to_host_on_exit = False
    with session:
        session.run()
        session.save_checkpoint(tmp_path / "first")
        session.run()
    for use in (session.save_checkpoint, lambda _: counting_session().load_from_session(session)):
        with pytest.raises(RuntimeError, match="detached without a fetch"):
            use(tmp_path / "second")
    session.load_checkpoint(tmp_path / "first")
    session.save_checkpoint(tmp_path / "second")
    assert saved(tmp_path / "second") == (1, 1)


@pytest.mark.parametrize("frozen", [["table"], []])
@pytest.mark.parametrize("attached", [True, False])
def test_a_read_only_memmap_does_not_hold_a_save_back(tmp_path, frozen, attached):
    def make():
        return {"table": popxl.variable(mapped(tmp_path / "table", "r")), "b": popxl.variable(0.0)}

    with counting(make, frozen=frozen) as session:
        for _ in range(5):
            session.run()
        if attached:
            session.save_checkpoint(tmp_path / "saved")
    if not attached:
        session.save_checkpoint(tmp_path / "saved")
    resumed = counting(make, frozen=frozen)
    resumed.load_checkpoint(tmp_path / "saved", "error")
    assert values(resumed) == {"table": 0 if frozen else 5, "b": 5}
    assert not np.fromfile(tmp_path / "table", np.float32).any()


@pytest.mark.parametrize(("file", "indexed"), [("w.npy", True), ("w.bin", True), ("w.bin", False)])
def test_views_of_a_memmap_are_loaded_back(tmp_path, file, indexed):
    def make():
        data = mapped(tmp_path / file)
        data[4:] = 10
        return {"a": popxl.variable(data[:4].reshape(2, 2)), "b": popxl.variable(data[4:])}

    with counting(make) as session:
        session.run()
        session.save_checkpoint(tmp_path / "saved")
        if not indexed:
            (tmp_path / "saved" / "mapped_variables.json").unlink()
        session.run(), session.run()
        session.load_checkpoint(tmp_path / "saved", "error")
        assert values(session) == {"a": 1, "b": 11}
        session.run()
    assert np.fromfile(tmp_path / file, np.float32).tolist() == [2, 2, 2, 2, 12, 12]
    if indexed:
        plain = counting(lambda: {"b": popxl.variable([0.0, 0.0])})
        plain.load_checkpoint(tmp_path / "saved", "none")
        initialise_memmap_dir_from_checkpoint(tmp_path / "saved", tmp_path / "maps")
        assert values(plain) == {"b": 11} and listing(tmp_path / "maps") == [file]
        (tmp_path / "saved" / "model" / file).write_bytes(bytes(24))
        with pytest.raises(ValueError, match="checksum"):
            session.load_checkpoint(tmp_path / "saved")
    (tmp_path / "saved" / "model" / file).write_bytes(bytes(12))
    with pytest.raises(ValueError, match="too short"):
        session.load_checkpoint(tmp_path / "saved")


def test_a_memmap_directory_may_be_under_the_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with popxl.Ir().main_graph:
        addons.VariableFactory(lambda: np.ones(2, np.float32)).create_tensor("w", memmap_dir="~/maps")
    assert listing(tmp_path) == ["maps/w.npy"]


def test_a_memmap_inside_the_checkpoint_is_not_its_own_copy(tmp_path):
    (tmp_path / "model").mkdir()
    with counting(lambda: {"b": popxl.variable(mapped(tmp_path / "model" / "w.npy")[:2])}) as session:
        session.run()
        session.save_checkpoint(tmp_path)
        session.run()
    assert np.fromfile(tmp_path / "model" / "w.npy", np.float32)[0] == 2 and saved(tmp_path) == (1, 1)


def test_bfloat16_is_saved_loaded_and_watched_for_nan(tmp_path):
    def make():
        ir = popxl.Ir()
        with ir.main_graph:
            w = popxl.variable([0.5, 1e30], popxl.bfloat16)
            w += 1
        return addons.TaskSession([], [], addons.NamedTensors(w=w), ir=ir)

    with make() as session:
        session.run()
    session.save_checkpoint(tmp_path)
    resumed = make()
    resumed.load_checkpoint(tmp_path, "error")
    assert resumed.get_tensor_data(resumed.state.w).tolist() == pytest.approx([1.5, 1e30], rel=2**-8)
    resumed.write_variable_data(resumed.state.w, np.full(2, np.nan, popxl.bfloat16.as_numpy()))
    with pytest.raises(FloatingPointError):
        resumed.save_checkpoint(tmp_path)


def test_every_kind_of_variable_is_resumed(tmp_path, monkeypatch):
    def make():
        return {
            "all": popxl.variable([0.0, 0.0, 0.0], retrieval_mode="all_replicas"),
            "shared": popxl.variable(popxl.SharedStorage.empty((2,), popxl.float32)),
            "parked": popxl.variable(np.zeros(2**18, np.float32)),
        }

    monkeypatch.setattr(parking, "_WORTH_A_FILE", 1)
    with counting(make, replicas=2) as session, counting(make, replicas=2) as resumed:
        for _ in range(2):
            session.run()
            session.save_checkpoint(tmp_path)
        resumed.load_checkpoint(tmp_path, "error")
        resumed.run()
        session.load_from_session(resumed, "error")
        session.run()
    assert values(session) == {"all": 4, "shared": 4, "parked": 4}


@pytest.mark.parametrize("then", ["elsewhere", "again", "another session"])
def test_only_what_a_save_wrote_is_deleted(tmp_path, then):
    session, first = counting_session(), tmp_path / "first"
    session.save_checkpoint(first)
    (first / "plots").mkdir()
    (first / "notes.txt").write_text("mine")
    np.save(first / "model" / "means.npy", [1])
    np.savez(first / "model" / "losses.npz", [1])
    if then == "another session":
        session = counting_session(["other"])
    if then != "elsewhere":
        session.save_checkpoint(first)
    session.save_checkpoint(tmp_path / "second")
    assert (
        listing(first) == ["model/losses.npz", "model/means.npy", "notes.txt"] and (first / "plots").exists()
    )


def test_values_that_have_diverged_never_cost_the_last_good_checkpoint(tmp_path):
    session = counting_session()
    set_generation(session, 1)
    session.save_checkpoint(tmp_path / "a")
    session.write_variable_data(session.state.b, np.full((2, 3), np.nan, np.float32))
    with pytest.raises(FloatingPointError, match="b turned NaN"):
        session.save_checkpoint(tmp_path / "a")
    for name in "bc":
        session.save_checkpoint(tmp_path / name)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "c"] and saved(tmp_path / "a") == (1, 1)
    session.load_checkpoint(tmp_path / "a")
    session.save_checkpoint(tmp_path / "d")
    assert [path.name for path in tmp_path.iterdir()] == ["d"]
