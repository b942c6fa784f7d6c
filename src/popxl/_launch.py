"""What `abele run` tells each process that it starts, through the environment."""

import os
from dataclasses import dataclass
from typing import Self

_VARIABLES = ("ABELE_INSTANCES", "ABELE_INSTANCE", "ABELE_REPLICAS")


@dataclass(frozen=True)
class Launch:
    """This process is number `instance` of `instances`, which drive `replicas` in all."""

    instances: int = 1
    instance: int = 0
    replicas: int = 1

    @classmethod
    def current(cls) -> Self:
        """The launch that this process is part of; without one, it stands alone."""
        return cls(*(int(os.environ[name]) for name in _VARIABLES)) if is_launched() else cls()

    def environment(self) -> dict[str, str]:
        """The variables from which `current` gives this."""
        return dict(zip(_VARIABLES, map(str, (self.instances, self.instance, self.replicas)), strict=True))


def is_launched() -> bool:
    """Whether `abele run` started this process."""
    return all(name in os.environ for name in _VARIABLES)
