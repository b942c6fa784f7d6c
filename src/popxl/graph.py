"""The public home of `Graph`."""

from popxl._ir.graph import Graph

__all__ = ["Graph"]
