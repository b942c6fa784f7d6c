"""`abele chat`."""

import contextlib
import importlib
import sys
from typing import Any

from abele._instances import from_first, is_first
from abele.cli._common import ProgressDisplay
from abele.cli._generating import Options, Speaker, taking_options
from abele.errors import AbeleError

_HELP = "/clear forgets the conversation, Ctrl-C stops a reply, and /exit or Ctrl-D ends the chat."


@taking_options
def chat(**options: Any) -> None:
    """Hold a conversation with a language model in the terminal."""
    with ProgressDisplay() as progress:
        speaker = Speaker(Options(**options), progress)
        speaker.load()
        progress.clear()
        converse(speaker)


def converse(speaker: Speaker) -> None:
    """Read messages and print replies, until the user ends it."""
    if is_first():
        print(f"Type a message. {_HELP}", file=sys.stderr)
        # Importing it gives `input` line editing and a history. Some builds of Python lack it.
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")
    messages = speaker.opening
    while (line := from_first(_read_line)) != "/exit":
        if line == "/clear":
            messages = speaker.opening
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                speaker.answer(asked)
            except AbeleError as error:
                print(f"abele: {error}", file=sys.stderr)
                continue
            except KeyboardInterrupt:
                print("\n[stopped]", file=sys.stderr)
            messages = [*asked, {"role": "assistant", "content": speaker.said}]


def _read_line() -> str:
    try:
        return input("> ").strip()
    except EOFError:
        return "/exit"
    except KeyboardInterrupt:
        print(f"\n{_HELP}", file=sys.stderr)
        return ""
