"""Generating text: the KV cache, the programs that fill it, and the sampler."""
