"""What a program asks about the launcher. There is none: one process drives every replica."""


def isPopdistEnvSet() -> bool:
    """Whether a launcher started this process as one of several instances."""
    return False


def getNumInstances() -> int:
    """The number of processes that share the replicas."""
    return 1


def getInstanceIndex() -> int:
    """This process's number among them."""
    return 0
