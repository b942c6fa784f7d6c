"""Finding the line of the user's program that is building an op."""

import functools
import os
import sys
from types import FrameType
from typing import NamedTuple

_POPXL = os.path.dirname(os.path.dirname(__file__))
_LIBRARY = (_POPXL + os.sep, _POPXL + "_addons" + os.sep)
_PLUMBING = ("contextlib.py", "functools.py")


class Source(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line} in {self.function}"


_shared_source = functools.lru_cache(4096)(Source)


def user_source(skip: int = 0) -> Source:
    """The innermost frame outside popxl and its addons, or the one `skip` such frames further out."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back is not None:
        file = frame.f_code.co_filename
        if not (file.startswith(_LIBRARY) or file.endswith(_PLUMBING)):
            if skip <= 0:
                break
            skip -= 1
        frame = frame.f_back
    return _shared_source(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
