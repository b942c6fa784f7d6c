import importlib

import pytest

from popxl import ops


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("call", "CallSiteInfo"),
        ("conv", "PadType"),
        ("conditional", "ConditionalSiteInfo"),
        ("negative_log_likelihood", "REDUCTION_TYPE"),
        ("collectives.collectives", "CollectiveOps"),
        ("collectives.collectives", "to_collective_op"),
        ("collectives.replicated_all_gather", "replicated_all_gather"),
        ("var_updates.accumulate", "accumulate_mean_"),
        ("random_seed", "create_random_seed"),
        ("scatter_reduce", "grouped_scatter_reduce"),
        ("reshape", "flatten_"),
        ("dynamic_update_", "dynamic_update_"),
    ],
)
def test_names_import_from_the_module_of_their_op(module, name):
    assert hasattr(importlib.import_module(f"popxl.ops.{module}"), name)


def test_the_function_stays_the_attribute():
    from popxl.ops.call import call

    assert ops.call is call
    with pytest.raises(ImportError):
        from popxl.ops.call import nothing  # noqa: F401


def test_code_copy_is_not_implemented():
    from popxl.ops.code_copy import code_copy

    with pytest.raises(NotImplementedError):
        code_copy(None, "buffer", "executable")
