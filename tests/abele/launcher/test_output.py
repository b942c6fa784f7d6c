"""Labelling the output of instances."""

import io

from abele.launcher.output import LabelledStream


def test_lines_stay_whole_and_unfinished_ones_are_shown():
    written = io.BytesIO()
    stream = LabelledStream(written)
    for instance, data in [(0, b"one "), (1, b"a\n\nb"), (0, b"line\n> ")]:
        stream.take(instance, data)
    assert written.getvalue() == b"[1] a\n[1] \n[0] one line\n"
    stream.show_unfinished(0)
    stream.take(0, b"\xff")
    stream.finish()
    assert written.getvalue().endswith(b"line\n[1] b\n[0] > \xff\n")


def test_gloos_greeting_is_dropped_however_it_arrives():
    end = b" peer ranks. Expected number of connected peer ranks is : 3\n"
    slow = [b"[Gloo] Rank 1 is connected to 3", end]
    interleaved = [b"[Gloo] Rank [Gloo] Rank 2 is connected to 3" + end + b"3 is connected to 3" + end]
    written = io.BytesIO()
    stream = LabelledStream(written)
    for data in [*slow, *interleaved, b"3 is connected to 4\n"]:
        stream.take(0, data)
        stream.show_unfinished(0)
    assert written.getvalue() == b"[0] 3 is connected to 4\n"
