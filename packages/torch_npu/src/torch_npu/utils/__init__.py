"""Facts about the vendor's toolkit."""

from typing import TYPE_CHECKING

from torch_npu.npu.utils import get_cann_version

__all__ = ["get_cann_version"]

# Hidden from type checkers, which would otherwise accept any name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise AttributeError(f"torch_npu.utils.{name} is not emulated by abele-npu")
