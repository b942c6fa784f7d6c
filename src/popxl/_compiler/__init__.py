"""Lowering of an Ir to one JAX function, and its compilation by XLA."""
