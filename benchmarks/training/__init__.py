"""Convolution, training and compilation, beside PyTorch or a plain case of the same work."""
