"""Callable objects that build graphs."""

from typing import Any


class Module:
    """An object that `Ir.create_graph` accepts in place of a function. Subclasses define `build`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.build(*args, **kwargs)

    def build(self, *args: Any, **kwargs: Any) -> Any:
        """Add this module's ops to the current graph, and return its outputs."""
        raise NotImplementedError(f"{type(self).__name__} must define `build`.")
