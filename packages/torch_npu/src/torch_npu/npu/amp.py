"""Mixed precision on the device."""

from typing import TYPE_CHECKING

import torch

from torch_npu._device.memory import NAME


class autocast(torch.autocast):
    """Shorthand for `torch.autocast("npu", ...)`."""

    def __init__(
        self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True
    ) -> None:
        super().__init__(NAME, dtype=dtype, enabled=enabled, cache_enabled=cache_enabled)


# Hidden from type checkers, which would otherwise accept any name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise AttributeError(f"torch.npu.amp.{name} is not emulated by abele-npu")
