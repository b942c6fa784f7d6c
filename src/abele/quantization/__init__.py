"""Choosing a precision for each matrix of a float model, and rounding it to that."""
