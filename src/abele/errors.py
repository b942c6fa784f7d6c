"""The error for what a user can put right."""


class AbeleError(Exception):
    """A model, file or request that cannot be used. The message names the cause."""
