"""Levels of graph rewriting. Only whether pass-through ops get resolved depends on them."""

import enum
from dataclasses import dataclass


class PatternsLevel(enum.IntEnum):
    NoPatterns = 0
    Minimal = 1
    Default = 2
    All = 3


@dataclass
class Patterns:
    level: PatternsLevel = PatternsLevel.Default
