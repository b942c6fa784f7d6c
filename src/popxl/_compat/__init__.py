"""Adapters for what programs use of the original's internals: `_pb_*`, `popart`, old import paths."""
