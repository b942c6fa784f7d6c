"""`abele generate`."""

import os
import select
import stat
import sys
from typing import Annotated, Any

from typer import Argument

from abele._files import read_standard_input
from abele._instances import from_first
from abele.cli._common import ProgressDisplay
from abele.cli._generating import Options, Speaker, taking_options
from abele.cli.chat import converse
from abele.errors import AbeleError

_SECONDS_BEFORE_A_HINT = 3


@taking_options
def generate(
    prompt: Annotated[str | None, Argument(help="What to say to the model.", show_default=False)] = None,
    **options: Any,
) -> None:
    """Reply to PROMPT with a language model, which is quantised to 4 bits on first use.

    Text that is piped in follows PROMPT, or stands for it. With neither, chat in the terminal.
    """
    with ProgressDisplay() as progress:
        speaker = Speaker(Options(**options), progress)
        text = from_first(lambda: _whole_prompt(prompt))
        if text is not None and not text.strip():
            raise AbeleError("The prompt is empty.")
        speaker.load()
        if text is None:
            progress.clear()
            converse(speaker)
        else:
            speaker.answer([*speaker.opening, {"role": "user", "content": text}])


def _whole_prompt(prompt: str | None) -> str | None:
    if prompt is None and sys.stdin.isatty():
        return None
    if prompt is None or prompt == "-":
        return read_standard_input().rstrip("\n")
    piped = _piped_text().rstrip("\n")
    return "\n\n".join(part for part in (prompt, piped) if part.strip())


def _piped_text() -> str:
    try:
        mode = os.fstat(sys.stdin.fileno()).st_mode
    except (AttributeError, OSError, ValueError):
        return ""
    # A service may be started on a socket that is never written to.
    if stat.S_ISCHR(mode) or (stat.S_ISSOCK(mode) and not select.select([sys.stdin], [], [], 0)[0]):
        return ""
    if not select.select([sys.stdin], [], [], _SECONDS_BEFORE_A_HINT)[0]:
        print("Waiting for the piped text. If there is none, add < /dev/null.", file=sys.stderr, flush=True)
    return read_standard_input()
