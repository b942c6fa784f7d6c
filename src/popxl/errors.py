"""The exceptions that PopXL programs catch. `popart` re-exports those that bear its name."""


class UndefinedValue(Exception):
    """A property, such as a tensor's IPU, has no value yet."""


class popart_exception(Exception):
    """A program is invalid."""


class popart_internal_exception(popart_exception):
    """A call site was edited in a way that cannot work."""


class popart_runtime_error(popart_exception):
    """A run was given the wrong data, or used a stream too often."""


class poplar_exception(Exception):
    """The device reported a fault."""


class poplar_runtime_error(poplar_exception):
    """The device reported a fault during a run."""


class poplar_application_runtime_error(poplar_runtime_error):
    """A check inside the running program failed."""
