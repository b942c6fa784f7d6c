"""What `_pb_ir.setPatterns` takes."""

from popxl._compat.patterns import Patterns, PatternsLevel

__all__ = ["Patterns", "PatternsLevel"]
