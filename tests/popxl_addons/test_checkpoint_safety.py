import contextlib
import errno
import itertools
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.popxl_addons.checkpointing import counting_session, generations, listing, set_generation

LAYOUT = ["dataloader.bin", "model/b.npz", "model/layer.w.npz", "session_info.json"]
FILE_SYSTEM_CALLS = ("mkdir", "rename", "replace", "unlink", "rmdir", "fsync")


@pytest.fixture
def session():
    made = counting_session()
    set_generation(made, 1)
    return made


@contextlib.contextmanager
def before_each_file_system_call(action):
    busy = False

    def wrapped(function):
        def call(*args, **kwargs):
            nonlocal busy
            if not busy:
                busy = True
                try:
                    action(function.__name__, *args)
                finally:
                    busy = False
            return function(*args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in FILE_SYSTEM_CALLS:
            patch.setattr(os, name, wrapped(getattr(os, name)))
        yield


def states_during_save(session, root, name):
    """Copies of `root` as a kill at each moment of a save would leave it."""
    copies = []

    def copy(*_):
        copies.append(shutil.copytree(root, root.with_name(f"killed_{len(copies)}")))

    with before_each_file_system_call(copy):
        session.save_checkpoint(root / name)
    copy()
    return copies


def loaded(session, directory):
    set_generation(session, -1)
    session.load_checkpoint(directory, "error")
    (generation,) = generations(session)
    return generation


def test_a_kill_during_an_overwrite_leaves_the_old_or_the_new_checkpoint(tmp_path, session):
    earlier = counting_session(["b", "dropped"])
    set_generation(earlier, 0)
    earlier.save_checkpoint(tmp_path / "root" / "saved")

    found = []
    for state in states_during_save(session, tmp_path / "root", "saved"):
        is_new = (state / "saved" / ".committed").exists() or 1 in found
        found.append(loaded(session if is_new else earlier, state / "saved"))
        set_generation(session, 2)
        session.save_checkpoint(state / "saved")
        assert listing(state / "saved") == LAYOUT and loaded(session, state / "saved") == 2
    assert found == sorted(found) and set(found) == {0, 1}


@pytest.mark.parametrize("made_by_user", [False, True])
def test_a_kill_during_retention_leaves_only_whole_checkpoints(tmp_path, session, made_by_user):
    root = tmp_path / "root"
    (root / "old" if made_by_user else root).mkdir(parents=True)
    session.save_checkpoint(root / "old")
    set_generation(session, 2)
    states = states_during_save(session, root, "new")

    def survivors(state):
        for directory in sorted(state.glob("[!.]*")):
            try:
                yield loaded(session, directory)
            except FileNotFoundError:
                assert made_by_user and directory.name == "old"

    history = [key for key, _ in itertools.groupby(set(survivors(state)) for state in states)]
    assert history == [{1}, {1, 2}, {2}]
    assert [path.name for path in root.iterdir()] == ["new"]


def test_the_new_checkpoint_is_on_the_disk_before_the_old_is_deleted(tmp_path, session):
    session.save_checkpoint(tmp_path / "old")
    events = []
    with before_each_file_system_call(
        lambda name, *args: events.append(os.fstat(args[0]).st_ino if name == "fsync" else (name, args[0]))
    ):
        session.save_checkpoint(tmp_path / "new")
    published = events.index(("rename", tmp_path / ".new.partial"))
    written = {path.stat().st_ino for path in (tmp_path / "new", *(tmp_path / "new").rglob("*"))}
    assert written <= set(events[:published])
    assert tmp_path.stat().st_ino in events[published : events.index(("rename", tmp_path / "old"))]


def test_a_process_that_is_really_killed_leaves_a_whole_checkpoint(tmp_path, session):
    session.save_checkpoint(tmp_path)
    script = """
import os, signal, sys
from tests.popxl_addons.checkpointing import counting_session, set_generation
session, replace = counting_session(), os.replace
set_generation(session, 2)
os.replace = lambda *paths: (replace(*paths), os.kill(os.getpid(), signal.SIGKILL))
session.save_checkpoint(sys.argv[1])
"""
    killed = subprocess.run(
        [sys.executable, "-c", script, tmp_path], cwd=Path(__file__).parents[2], check=False
    )
    assert killed.returncode == -signal.SIGKILL
    assert loaded(session, tmp_path) == 2


@pytest.mark.parametrize("name", ["old", "new"])
def test_a_write_that_finds_no_room_costs_no_checkpoint(tmp_path, session, name):
    session.save_checkpoint(tmp_path / "old")
    set_generation(session, 2)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        with pytest.raises(OSError, match="too large"):
            session.save_checkpoint(tmp_path / name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert listing(tmp_path) == [f"old/{file}" for file in LAYOUT] and loaded(session, tmp_path / "old") == 1


def test_an_error_at_any_call_leaves_a_whole_checkpoint(tmp_path, session):
    found = set()
    for failing in range(30):
        set_generation(session, 1)
        session.save_checkpoint(tmp_path)
        set_generation(session, 2)

        def fail(*_, countdown=itertools.count(failing, -1)):  # noqa: B008
            if next(countdown) == 0:
                raise OSError(errno.ENOSPC, "No space left on device")

        with contextlib.suppress(OSError), before_each_file_system_call(fail):
            session.save_checkpoint(tmp_path)
        found.add(loaded(session, tmp_path))
    assert found == {1, 2}


def test_state_that_is_not_json_costs_no_checkpoint(tmp_path, session):
    session.save_checkpoint(tmp_path)
    session.add_session_state_info({"callback": print})
    with pytest.raises(TypeError, match="JSON"):
        session.save_checkpoint(tmp_path)
    assert loaded(session, tmp_path) == 1


def test_the_user_s_own_files_and_nested_checkpoints_are_never_deleted(tmp_path, session):
    project = tmp_path / "project"
    (project / "model").mkdir(parents=True)
    (project / "model" / "layers.py").write_text("source")
    for directory in (project, project, project / "runs", project / "runs" / "last"):
        session.save_checkpoint(directory)
    assert listing(project) == ["model/layers.py", *(f"runs/last/{file}" for file in LAYOUT)]


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip_a_value(path):
    path.write_bytes(path.read_bytes().replace(np.float32(1).tobytes(), np.float32(3).tobytes(), 1))


def claim_a_terabyte(path):
    with zipfile.ZipFile(path, "w") as archive, archive.open("b.npy", "w") as member:
        np.lib.format.write_array_header_1_0(
            member, {"descr": "<f4", "fortran_order": False, "shape": (2**38,)}
        )


class Trap:
    def __reduce__(self):
        return pytest.fail, ("A checkpoint was unpickled.",)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("model/b.npz", truncate),
        ("model/b.npz", flip_a_value),
        ("model/b.npz", claim_a_terabyte),
        ("model/b.npz", lambda path: path.write_bytes(b"")),
        ("model/b.npz", lambda path: np.savez(path, b=np.ones((3, 2), np.float32))),
        ("model/b.npz", lambda path: np.savez(path, b=np.ones((2, 3), np.float16))),
        ("model/b.npz", lambda path: np.savez(path, other=np.ones((2, 3), np.float32))),
        ("model/b.npz", lambda path: np.savez(path, b=np.full((2, 3), Trap()))),
        ("session_info.json", truncate),
        ("session_info.json", lambda path: path.write_text("[1]")),
        ("session_info.json", lambda path: path.write_text("[" * 100_000)),
        ("session_info.json", lambda path: path.write_text('{"steps": "3"}')),
        ("dataloader.bin", truncate),
    ],
)
def test_a_bad_file_is_named_and_nothing_changes(tmp_path, session, file, damage):
    session.save_checkpoint(tmp_path)
    damage(tmp_path / file)
    set_generation(session, 2)
    with pytest.raises(ValueError, match=file):
        session.load_checkpoint(tmp_path)
    assert generations(session) == {2}


def test_session_info_may_be_edited_on_windows(tmp_path, session):
    session.save_checkpoint(tmp_path / "my runs")
    (tmp_path / "my runs" / "session_info.json").write_bytes('{\r\n"steps": 7}\r\n\r\n'.encode("utf-8-sig"))
    session.load_checkpoint(tmp_path / "my runs")
    assert session.session_state == {"steps": 7}


def test_no_name_leads_outside_the_directory(tmp_path, session):
    saved, outside = tmp_path / "saved", tmp_path / "outside.npz"
    outside.write_text("precious")
    (saved / ".committed").mkdir(parents=True)
    (saved / ".committed" / "journal.json").write_text(
        json.dumps({"version": 1, "removed": ["../outside.npz"]})
    )
    (saved / "session_info.json").symlink_to(outside)
    session.save_checkpoint(saved)

    session.state._map["../../../../escaped"] = session.state.b
    with pytest.raises(ValueError, match="escaped"):
        session.save_checkpoint(saved)

    shutil.rmtree(saved / "model")
    (saved / "model").symlink_to(tmp_path)
    with pytest.raises(ValueError, match="is a link"):
        counting_session().save_checkpoint(saved)
    assert outside.read_text() == "precious" and sorted(os.listdir(tmp_path)) == ["outside.npz", "saved"]


def test_an_interrupted_save_of_a_later_release_is_not_guessed_at(tmp_path, session):
    session.save_checkpoint(tmp_path)
    (tmp_path / ".committed").mkdir()
    (tmp_path / ".committed" / "journal.json").write_text('{"version": 2}')
    with pytest.raises(ValueError, match="version 2"):
        session.load_checkpoint(tmp_path)
