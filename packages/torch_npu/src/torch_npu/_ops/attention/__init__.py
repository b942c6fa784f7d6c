"""Attention: its layouts, masks and paged caches, the one computation, and the ops over them."""
