"""A random seed that is part of a program's state."""

import popxl
from popxl.extend import keep_resident
from popxl.tensor import Variable

__all__ = ["seed_variable"]


def seed_variable(
    seed: int, replica_grouping: popxl.ReplicaGrouping | None = None
) -> tuple[Variable, popxl.Tensor]:
    """A seed for each replica group; by default, for each replica.

    Returns the variable by which a Session reads and writes the seeds, `(groups, 2)` or `(2,)` for
    one group, and this replica's seed, a uint32 `(2,)` of the main graph whose changes persist.
    """
    grouping = replica_grouping or popxl.gir().replica_grouping(group_size=1)
    seeds = popxl.create_seeds(seed, replicas=grouping.num_groups)
    with popxl.gmg():
        buffer = popxl.remote_buffer((2,), popxl.uint32)
        variable = popxl.remote_variable(seeds, buffer, name="random_seed", replica_grouping=grouping)
        return variable, keep_resident(variable, "seed")
