"""Keeping JAX's own messages out of the log of a program that knows nothing of JAX."""

import logging


def install() -> None:
    """Show only JAX's warnings, unless a level was chosen for it. At INFO it lists absent back ends."""
    logger = logging.getLogger("jax")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.WARNING)
