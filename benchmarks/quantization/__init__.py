"""Divergence from the float model against size, beside llama.cpp's files."""
