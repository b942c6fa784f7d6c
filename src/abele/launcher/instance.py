"""What each started process runs: it joins the job, and then becomes the user's script."""

import contextlib
import json
import logging
import os
import signal
import sys
import threading
from typing import NoReturn

import popdist
from abele._script import report_failure, run_script
from abele.launcher.joining import join, wait_for_news_of_peers
from popdist import Launch


def main() -> None:
    """The arguments are the launcher's settings as JSON, and then the script with its own."""
    settings, command = json.loads(sys.argv[1]), sys.argv[2:]
    threading.Thread(target=_end_with_launcher, args=[settings["lifeline"]], daemon=True).start()
    launch = Launch.current()
    is_alone = launch.instances == 1
    try:
        if not is_alone:
            join(launch, settings["coordinator"], settings["gpu"], settings["is_across_hosts"])
        status = run_script(command, settings["is_module"])
        if not (is_alone or status):
            popdist.meet("exit")
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except BaseException as error:
        if not is_alone:
            wait_for_news_of_peers(error, settings["is_across_hosts"])
        report_failure(error)
        status = 1
    if status and not is_alone:
        _leave(status)
    sys.exit(status)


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
