"""The version of the vendor's toolkit that is imitated."""

import re
from itertools import zip_longest


def get_cann_version(module: str = "CANN") -> str:
    """The toolkit's version, which is the same for each of its modules."""
    return "9.0.0"


def _is_gte_cann_version(version: str, module: str = "CANN") -> bool:
    """Whether the toolkit is `version` or later. A release follows its candidates, such as 9.0.RC1."""
    pairs = zip_longest(_numbers(get_cann_version(module)), _numbers(version), fillvalue=0)
    return next((ours > wanted for ours, wanted in pairs if ours != wanted), True)


def _numbers(version: str) -> list[int]:
    release = re.match(r"\d+(\.\d+)*", version)
    if release is None:
        raise ValueError(f"A version starts with a number, as 8.1.RC1 does, but got {version!r}")
    return [int(number) for number in release[0].split(".")]
