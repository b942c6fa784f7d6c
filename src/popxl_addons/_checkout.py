"""The git checkout that a program runs in."""

import functools
import subprocess


@functools.cache
def commit() -> str | None:
    """The short hash of the commit checked out around the working directory, if there is one."""
    try:
        result = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, check=True, text=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return result.stdout[:7]
