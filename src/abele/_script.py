"""Running a user's script as `python` would, on the terms that programs for IPUs were written for."""

import dataclasses
import multiprocessing.spawn
import os
import runpy
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

_BUILDS_CPP_OPS = ("cppimport", "examples_utils")
_ABOUT_CPP_OPS = (
    "abele: An op in C++ that includes PopART's or Poplar's headers cannot be built, since there is no "
    "Poplar here. Write it in JAX as a custom op, with popxl.extend.custom_op (docs/custom-ops.md). The "
    "applications' rotary embeddings have ready replacements (docs/porting.md)."
)


def run_script(arguments: Sequence[str], is_module: bool = False) -> int:
    """Make this process the script that `arguments` start with. Returns its exit status."""
    allow_shared_defaults()
    sys.argv = list(arguments)
    try:
        _run_as_main(arguments[0], is_module)
    except SystemExit as end:
        if end.code in (None, 0):
            return 0
        if not isinstance(end.code, int):
            print(end.code, file=sys.stderr)
        _advise(end)
        return end.code if isinstance(end.code, int) else 1
    return 0


def report_failure(error: BaseException) -> None:
    """Print what a script raised, as Python would."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(("abele.", "runpy")):
        frames = frames.tb_next
    sys.excepthook(type(error), error.with_traceback(frames), frames)
    _advise(error)


def _run_as_main(script: str, is_module: bool) -> None:
    if is_module:
        sys.path.insert(0, os.getcwd())
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    elif Path(script).is_dir():
        runpy.run_path(script, run_name="__main__")
    else:
        # Unlike runpy, Python makes `__file__` absolute and leaves `sys.argv[0]` as it was typed.
        main = ModuleType("__main__")
        # What a spawned worker sends back is looked up under the second name.
        sys.modules["__main__"] = sys.modules["__mp_main__"] = main
        main.__file__ = os.path.abspath(script)
        sys.path.insert(0, str(Path(script).resolve().parent))
        exec(compile(Path(script).read_bytes(), main.__file__, "exec"), vars(main))


def _advise(error: BaseException) -> None:
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, ModuleNotFoundError):
        modules.append(error.name or "")
    if any(module.partition(".")[0] in _BUILDS_CPP_OPS for module in modules):
        print(_ABOUT_CPP_OPS, file=sys.stderr)


def allow_shared_defaults() -> None:
    """Bring back Python 3.10's rule for dataclasses, which refuses only a list, dict or set as a default.

    Later versions refuse whatever cannot be hashed, such as another dataclass's instance.
    """
    get_field: Callable[..., Any] = vars(dataclasses)["_get_field"]
    if get_field.__module__ == __name__:
        return

    def get_field_leniently(cls: type, name: str, *more: Any) -> Any:
        try:
            return get_field(cls, name, *more)
        except ValueError:
            field: Any = getattr(cls, name, None)
            if not isinstance(field, dataclasses.Field):
                field = dataclasses.field(default=field)
            if isinstance(default := field.default, list | dict | set):
                raise
        field.default = None
        setattr(cls, name, field)
        get_field(cls, name, *more).default = default
        return field

    vars(dataclasses)["_get_field"] = get_field_leniently
    # A spawned worker imports the script afresh, just after it has unpickled this data.
    get_data = multiprocessing.spawn.get_preparation_data
    multiprocessing.spawn.get_preparation_data = lambda name: get_data(name) | {__name__: _InWorker()}


class _InWorker:
    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return allow_shared_defaults, ()
