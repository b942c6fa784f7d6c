"""Generating text: a paged KV cache, an engine that prefills and steps, and a scheduler over it."""
