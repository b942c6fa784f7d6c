"""What each started process runs: it joins the job, and then becomes the user's script."""

import contextlib
import json
import logging
import os
import runpy
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import NoReturn

import jax

from abele.launcher.joining import SILENCE_SECONDS, join
from popxl._launch import Launch
from popxl._runtime import instances


def main() -> None:
    """The arguments are the launcher's settings as JSON, and then the script with its own."""
    settings, sys.argv = json.loads(sys.argv[1]), sys.argv[2:]
    threading.Thread(target=_end_with_launcher, args=[settings["lifeline"]], daemon=True).start()
    launch = Launch.current()
    if launch.instances == 1:
        _run_script(settings["is_module"])
        return
    try:
        join(launch, settings["coordinator"], settings["gpu"], settings["is_across_hosts"])
        _run_script(settings["is_module"])
        instances.meet("exit")
    except KeyboardInterrupt:
        _leave(128 + signal.SIGINT)
    except BaseException as error:
        if _has_lost_a_peer(error):
            # The peer's launcher or JAX ends this process meanwhile, and they can name the peer.
            time.sleep(SILENCE_SECONDS + 10)
        if not isinstance(error, SystemExit):
            traceback.print_exc()
        elif isinstance(error.code, int):
            _leave(error.code)
        else:
            print(error.code, file=sys.stderr)
        _leave(1)


def _run_script(is_module: bool) -> None:
    try:
        if is_module:
            sys.path.insert(0, os.getcwd())
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
            runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as end:
        if end.code not in (None, 0):
            raise


def _has_lost_a_peer(error: BaseException | None) -> bool:
    while error is not None:
        # A failure that is met while an array is read comes as a ValueError.
        if isinstance(error, jax.errors.JaxRuntimeError | ValueError) and "Gloo " in str(error):
            return True
        error = error.__cause__ or error.__context__
    return False


def _leave(status: int) -> NoReturn:
    """A normal exit would wait for the other instances, which are waiting for this one."""
    with contextlib.suppress(OSError, ValueError):
        logging.shutdown()
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)


def _end_with_launcher(lifeline: int) -> None:
    """Nothing is ever written to the pipe, so the read returns when the launcher is gone."""
    os.read(lifeline, 1)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
