"""The rewrites that programs ask for between differentiating and making a Session."""

import popxl
from popxl.extend import apply_patterns, graphs_of

__all__ = ["apply_pre_alias_patterns"]

_RESOLVES = {"no_patterns": False, "minimal": False, "default": True, "all": True}


def apply_pre_alias_patterns(ir: popxl.Ir, level: str = "default") -> None:
    """At the levels `"default"` and `"all"`, turn each all-reduce of identical inputs into a plain copy.

    The copy no longer reduces its gradient, so differentiate first. The levels `"no_patterns"` and
    `"minimal"` change nothing.
    """
    if level not in _RESOLVES:
        raise KeyError(f"level must be one of {', '.join(_RESOLVES)}, not {level!r}.")
    if _RESOLVES[level]:
        for graph in graphs_of(ir.main_graph):
            apply_patterns(graph)
