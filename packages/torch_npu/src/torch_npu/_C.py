"""The part of the vendor's native module that programs call directly."""

from typing import TYPE_CHECKING

from torch_npu.npu import config


def _npu_getOption(name: str) -> bytes | None:
    """An option's setting, or None if it has not been set."""
    if name != "ALLOW_INTERNAL_FORMAT" or not hasattr(config, "allow_internal_format"):
        return None
    return b"enable" if config.allow_internal_format else b"disable"


# Hidden from type checkers, which would otherwise accept any name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise AttributeError(f"torch_npu._C.{name} is not emulated by abele-npu")
