"""A small TaskSession whose every saved part shows which run it comes from."""

from pathlib import Path

import numpy as np

import popxl
import popxl_addons as addons
from popxl import ops


class Loader:
    def __init__(self):
        self.position = 0

    def save(self, filename):
        Path(filename).write_text(f"{self.position}.")

    def resume(self, filename):
        text = Path(filename).read_text()
        self.position = int(text[: text.index(".")])

    def get_state(self):
        return self.position


def counting_session(names=("layer.w", "b"), shape=(2, 3), max_checkpoints=1):
    """Each run adds one to every variable, including `session.unsaved`, which is not in the state."""
    ir = popxl.Ir()
    with ir.main_graph:
        unsaved, *variables = (popxl.variable(np.zeros(shape, np.float32)) for _ in range(len(names) + 1))
        for variable in (unsaved, *variables):
            ops.add_(variable, popxl.constant(1.0))
    session = addons.TaskSession([], [], addons.NamedTensors.pack(names, variables), max_checkpoints, ir=ir)
    session.unsaved = unsaved
    return session


def set_generation(session, number):
    """Make every part of the session's state equal `number`."""
    session.write_variables_data(
        {v: np.full(v.shape, number, np.float32) for v in session.state.values_flat()}
    )
    session.session_state = {"steps": number}
    session.dataloader = Loader()
    session.dataloader.position = number


def generations(session):
    """The distinct values among all the parts of the session's state."""
    values = np.unique(session.get_named_tensors_data().values_flat()).tolist()
    return {*values, session.session_state["steps"], session.dataloader.position}


def listing(directory):
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())
