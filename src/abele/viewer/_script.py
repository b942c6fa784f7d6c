"""Running a user's script as far as the program that it builds."""

import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import popxl
from abele.errors import AbeleError
from popxl.extend import ops_of


class _Reached(BaseException):
    """Stops the script. It is no `Exception`, so that the script's own handlers let it pass."""


def program_of(script: Path, arguments: Sequence[str], session: int) -> tuple[popxl.Ir, bool]:
    """The Ir and the `int8_activations` of the script's `session`th Session, at which it is stopped.

    A script that makes no Session runs to its end, and gives the last Ir that it put ops in.
    """
    irs: list[popxl.Ir] = []
    sessions: list[tuple[popxl.Ir, bool]] = []
    make_ir, make_session = popxl.Ir.__init__, popxl.Session.__init__

    def record_ir(self: popxl.Ir, *args: Any, **kwargs: Any) -> None:
        make_ir(self, *args, **kwargs)
        irs.append(self)

    def record_session(self: popxl.Session, ir: popxl.Ir, *args: Any, **kwargs: Any) -> None:
        sessions.append((ir, kwargs.get("int8_activations", False)))
        if len(sessions) >= session:
            raise _Reached
        make_session(self, ir, *args, **kwargs)

    with (
        mock.patch.object(popxl.Ir, "__init__", record_ir),
        mock.patch.object(popxl.Session, "__init__", record_session),
        mock.patch.object(sys, "argv", [str(script), *arguments]),
    ):
        # It stays, since the script's custom ops may import its neighbours when they are compiled.
        sys.path.insert(0, str(script.resolve().parent))
        try:
            runpy.run_path(str(script), run_name="__main__")
        except _Reached:
            pass
        except SystemExit as stop:
            if stop.code:
                raise

    if len(sessions) >= session:
        return sessions[session - 1]
    if session > 1:
        raise AbeleError(f"There is no Session number {session}: {script} made {len(sessions)}.")
    built = [ir for ir in irs if ops_of(ir.main_graph)]
    if not built:
        raise AbeleError(f"{script} made no popxl.Session, and no popxl.Ir with ops in its main graph.")
    return built[-1], False
