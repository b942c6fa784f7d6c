"""Refusing XLA to a forked child, which has none of its threads and would wait for them for ever."""

import os

_is_started = False
is_in_child = False


def note_start() -> None:
    """XLA is about to be used."""
    global _is_started
    refuse_in_child()
    _is_started = True


def refuse_in_child() -> None:
    if is_in_child:
        raise RuntimeError(
            "This process is a fork of one that had already made a Session, and XLA cannot run after a "
            'fork. Start it with multiprocessing.get_context("spawn"), or fork before the first Session.'
        )


def _note_fork() -> None:
    global is_in_child
    is_in_child = _is_started


os.register_at_fork(after_in_child=_note_fork)
