"""The log, as an object."""

from functools import partial

from popxl._logging import log, set_level


class Logger:
    setLevel = staticmethod(set_level)
    debug = staticmethod(partial(log, "DEBUG"))
    info = staticmethod(partial(log, "INFO"))
    warn = staticmethod(partial(log, "WARN"))
    error = staticmethod(partial(log, "ERR"))
    critical = staticmethod(partial(log, "CRITICAL"))


def initializePoplarDebugInfo(filename: str, format: str = "cbor") -> None:
    """Accepted so that programs run. Poplar compiles nothing, so no file is written."""


def getLogger(name: str = "all") -> Logger:
    """The process's one log, whatever the `name`."""
    return Logger()
