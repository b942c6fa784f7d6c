import json
import sys
import zipfile
from pathlib import Path
from shutil import copytree
from types import SimpleNamespace

import numpy as np
import pytest

import popdist
import popxl
import popxl_addons as addons
from popxl import ops
from popxl_addons.task_session import initialise_memmap_dir_from_checkpoint
from tests.popxl_addons.checkpointing import counting_session, generations, listing, set_generation


def values(session):
    return {name: array.flat[0] for name, array in session.get_named_tensors_data().to_dict().items()}


def session_of(**variables):
    for variable in variables.values():
        ops.identity(variable)
    return addons.TaskSession(
        [], [], addons.NamedTensors(**variables), ir=popxl.gir(), device_desc="ipu_model"
    )


def test_streams_are_named_and_runs_are_counted():
    ir = popxl.Ir()
    with ir.main_graph:
        inputs = addons.InputStreams(x=((), popxl.float32))
        sink = popxl.d2h_stream((), popxl.float32, "y")
        ops.host_store(sink, ops.host_load(inputs.x) * 2)
    session = addons.TaskSession(inputs, [sink], addons.NamedTensors(), ir=ir, device_desc="ipu_hw")
    assert session.inputs is inputs and session.outputs.y is sink
    session.add_session_state_info({"epoch": 3})
    with session:
        assert session.run({inputs.x: 4.0})[sink] == 8
    assert session.session_state == {"steps": 1, "epoch": 3}


def test_a_dataloader_must_be_able_to_save_and_resume(caplog):
    session = counting_session()
    assert session.dataloader is None and "no dataloader" in caplog.text
    with pytest.raises(ValueError, match="`save` and `resume`"):
        session.dataloader = SimpleNamespace(save=print)


def test_the_layout_is_one_plain_npz_for_each_tree_path(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    session = counting_session(("layer.0.w", "file"))
    set_generation(session, 4)
    session.add_session_state_info({"loss": np.float32(0.5)})
    with session:
        session.run()
        session.save_checkpoint("~/runs/first")
    saved = tmp_path / "runs" / "first"
    assert listing(tmp_path) == [
        f"runs/first/{name}"
        for name in ("dataloader.bin", "model/file.npz", "model/layer.0.w.npz", "session_info.json")
    ]
    assert json.loads((saved / "session_info.json").read_text()) == {"steps": 5, "loss": 0.5}
    with np.load(saved / "model" / "layer.0.w.npz") as archive:
        np.testing.assert_equal(dict(archive), {"layer.0.w": np.full((2, 3), 5, np.float32)})
        assert archive.zip.infolist()[0].compress_type == zipfile.ZIP_STORED


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_checkpoint_written_by_numpy_loads_with_its_group_axis(tmp_path, save):
    weight = np.asfortranarray(np.arange(12, dtype=np.float16).reshape(2, 2, 3))
    (tmp_path / "model").mkdir()
    save(tmp_path / "model" / "w.npz", w=weight)
    (tmp_path / "model" / "._w.npz").write_bytes(b"left by macOS")
    (tmp_path / "session_info.json").write_bytes('{"steps": 12}\r\n'.encode("utf-8-sig"))
    ir = popxl.Ir(2)
    with ir.main_graph:
        session = session_of(w=popxl.variable(weight * 0, replica_grouping=ir.replica_grouping(group_size=1)))
    session.load_checkpoint(tmp_path, "error")
    np.testing.assert_array_equal(session.get_named_tensors_data().w, weight)
    assert session.session_state == {"steps": 12}


def test_scalars_float8_and_bools_survive(tmp_path):
    def build(scale):
        with popxl.Ir().main_graph:
            return session_of(
                scalar=popxl.variable(3 * scale),
                eight=popxl.variable(np.float32([0.5, -2]) * scale, popxl.float8_143),
                flags=popxl.variable(np.array([True, False]) & bool(scale)),
            )

    source, target = build(1), build(0)
    source.save_checkpoint(tmp_path)
    target.load_checkpoint(tmp_path, "error")
    for name, array in source.get_named_tensors_data().to_dict().items():
        assert target.get_named_tensors_data()[name].tobytes() == array.tobytes() != bytes(array.nbytes)


def test_loading_while_attached_keeps_the_other_variables(tmp_path):
    source, target = counting_session(["b"]), counting_session()
    addons.write_variables_pb(source, {source.state.b: np.full((2, 3), 50, np.float32)})
    source.save_checkpoint(tmp_path)
    with target:
        target.run()
        target.load_checkpoint(tmp_path, "none")
        target.run()
        target.load_from_session(source)
        target.run()
    assert values(target) == {"layer.w": 3, "b": 51}
    assert target.get_tensor_data(target.unsaved).max() == 3 and target.session_state == {"steps": 2}


@pytest.mark.parametrize("through_disk", [True, False])
def test_names_are_compared_in_both_directions(tmp_path, caplog, through_disk):
    source, target = counting_session(["both", "theirs"]), counting_session(["both", "ours"])
    set_generation(source, 7)
    source.save_checkpoint(tmp_path)

    def load(mode):
        return (
            target.load_checkpoint(tmp_path, mode) if through_disk else target.load_from_session(source, mode)
        )

    with pytest.raises(ValueError, match=r": ours\..*this session: theirs"):
        load("error")
    with pytest.raises(ValueError, match="report_missing"):
        load("loud")
    assert values(target) == {"both": 0, "ours": 0}
    load("none")
    assert not caplog.text and values(target) == {"both": 7, "ours": 0}
    load("warn")
    assert "ours" in caplog.text and "theirs" in caplog.text


def test_the_session_state_is_replaced_and_its_keys_are_compared(tmp_path):
    session = counting_session()
    set_generation(session, 2)
    session.save_checkpoint(tmp_path)
    session.add_session_state_info({"epoch": 1})
    with pytest.raises(ValueError, match="epoch"):
        session.load_checkpoint(tmp_path, "error")
    session.load_checkpoint(tmp_path)
    assert session.session_state == {"steps": 2}
    (tmp_path / "session_info.json").unlink()
    session.load_checkpoint(tmp_path, "error")
    assert session.session_state == {"steps": 0}


@pytest.mark.parametrize("report", ["none", "warn", "error"])
def test_a_path_without_a_checkpoint_is_refused(tmp_path, report):
    session = counting_session()
    session.save_checkpoint(tmp_path / "runs" / "first")
    for path in ("typo", "runs", "runs/first/model", "runs/first/session_info.json"):
        with pytest.raises(FileNotFoundError, match=f"no checkpoint at .*{path}"):
            session.load_checkpoint(tmp_path / path, report)
        with pytest.raises(FileNotFoundError):
            initialise_memmap_dir_from_checkpoint(tmp_path / path, tmp_path / "maps")


@pytest.mark.parametrize(("limit", "kept"), [(1, "d"), (2, "ad"), (None, "abcd")])
def test_the_latest_saves_are_kept(tmp_path, limit, kept):
    session = counting_session(max_checkpoints=limit)
    for number, name in enumerate("aabcad"):
        set_generation(session, number)
        session.save_checkpoint(tmp_path / name)
    assert sorted(path.name for path in tmp_path.iterdir()) == list(kept)
    session.load_checkpoint(tmp_path / kept[0], "error")
    assert generations(session) == {4 if "a" in kept else 5}


def test_only_the_first_instance_writes(tmp_path, monkeypatch):
    monkeypatch.setattr(popdist, "getInstanceIndex", lambda: 1)
    counting_session().save_checkpoint(tmp_path / "saved")
    assert not any(tmp_path.iterdir())


def test_a_view_of_a_memory_map_is_saved_as_its_file(tmp_path):
    saved = tmp_path / "saved"
    mapped = np.memmap(tmp_path / "table.npy", np.float32, "w+", shape=(6,))
    mapped[:] = np.arange(6)
    with popxl.Ir().main_graph:
        factories = addons.NamedVariableFactories(w=addons.VariableFactory(lambda: np.ones(2, np.float32)))
        direct = factories.init(memmap_dir=str(saved / "model")).w
        session = session_of(direct=direct, view=popxl.variable(mapped.reshape(2, 3)))
    session.save_checkpoint(saved)
    assert listing(saved / "model") == ["direct.npz", "table.npy", "w.npy"]
    initialise_memmap_dir_from_checkpoint(saved, tmp_path / "maps")
    assert (tmp_path / "maps" / "table.npy").read_bytes() == np.arange(6, dtype=np.float32).tobytes()


class RecordingRun:
    """Stands in for the Weights & Biases service, keeping artifacts in a folder."""

    def __init__(self, folder):
        self.folder, self.logged = folder, []

    def new_artifact(self, name, type):
        return SimpleNamespace(add_dir=lambda source: copytree(source, self.folder / type / f"{name}:latest"))

    def log_artifact(self, artifact):
        self.logged.append(artifact)

    def use_artifact(self, name, type):
        return SimpleNamespace(download=lambda: str(self.folder / type / name))

    def log(self, entries, step):
        self.logged.append((step, entries))


def test_checkpoints_and_histograms_go_to_wandb(tmp_path, monkeypatch):
    run = RecordingRun(tmp_path)
    monkeypatch.setitem(
        sys.modules, "wandb", SimpleNamespace(run=run, Artifact=run.new_artifact, Histogram=list)
    )
    session = counting_session(["w"], shape=(2,))
    set_generation(session, 3)
    session.save_checkpoint("wandb://gpt")
    set_generation(session, 0)
    session.load_checkpoint("wandb://gpt", "error")
    assert generations(session) == {3} and not Path("wandb:").exists()
    session.wandb_variable_histograms(step=9)
    assert run.logged[1:] == [(9, {"w:histogram": [3, 3], "w:not_finite": 0})]
