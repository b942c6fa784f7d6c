"""Running a user's script as far as the program that it builds."""

import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

import popxl
from abele._script import allow_shared_defaults
from abele.errors import AbeleError
from popxl.extend import ops_of


class _Reached(BaseException):
    """Stops the script. It is no `Exception`, so that the script's own handlers let it pass."""


def program_of(script: Path, arguments: Sequence[str], session: int) -> popxl.SessionRequest | popxl.Ir:
    """What the script asks of its `session`th Session, at which it is stopped.

    A script that makes no Session runs to its end, and gives the last Ir that it put ops in.
    """
    allow_shared_defaults()
    irs: list[popxl.Ir] = []
    sessions: list[popxl.SessionRequest] = []

    def record(request: popxl.SessionRequest) -> None:
        sessions.append(request)
        if len(sessions) >= session:
            raise _Reached

    own_arguments, sys.argv = sys.argv, [str(script), *arguments]
    with popxl.observe_irs(irs.append), popxl.observe_sessions(record):
        # It stays, since the script's custom ops may import its neighbours when they are compiled.
        sys.path.insert(0, str(script.resolve().parent))
        try:
            runpy.run_path(str(script), run_name="__main__")
        except _Reached:
            pass
        except SystemExit as stop:
            if stop.code:
                raise
        finally:
            sys.argv = own_arguments

    if len(sessions) >= session:
        return sessions[session - 1]
    if session > 1:
        raise AbeleError(f"There is no Session number {session}: {script} made {len(sessions)}.")
    built = [ir for ir in irs if ops_of(ir.main_graph)]
    if not built:
        raise AbeleError(f"{script} made no popxl.Session, and no popxl.Ir with ops in its main graph.")
    return built[-1]
