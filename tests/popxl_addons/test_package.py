import importlib
import inspect

import pytest

import popxl_addons as addons

NAMES = """
    Module NamedTensors NamedVariableFactories VariableFactory GraphWithNamedArgs BoundGraph GraphCache
    add_variable_input add_replica_sharded_variable_input function create_grad_graph_info
    autodiff autodiff_with_accumulation recompute_graph pipelined_execution RemoteHandle
    batch_serialise batch_serialise_fwd_and_grad batch_serial_buffer enable_fc_pass disable_fc_pass
    set_available_memory_proportion_by_ipu set_graph_available_memory_proportion_by_ipu
    load_remote_graph store_remote_graph named_buffers named_variable_buffers create_remote_buffer
    cross_entropy cross_entropy_with_grad fp8_amax_scale host_load host_store print_tensor print_text
    route_tensor_into_graph is_subgraph seed_variable InputStreams OutputStreams TaskSession
    write_variables_pb timer OrderedDict WeightsDict
    total_FLOPs evaluate_FLOPs evaluate_ir_FLOPs print_FLOPs format_flops_scientific
"""


def test_the_top_level_names():
    munging = set(addons.array_munging.__all__) - {"tensor_parallel_output"}
    assert [name for name in (*NAMES.split(), *munging) if not callable(getattr(addons, name, None))] == []
    assert addons.ops.__name__ == "popxl_addons.ops" and addons.module.Module is addons.Module
    assert addons.transforms.recompute_graph is addons.recompute_graph
    assert not hasattr(addons, "no_such_name")


@pytest.mark.parametrize(
    "path", ["transforms.autodiff", "seed_variable", "ops.cross_entropy", "ops.fp8_amax_scale"]
)
def test_a_function_shadows_its_module(path):
    package, name = f"popxl_addons.{path}".rsplit(".", 1)
    function = getattr(importlib.import_module(f"{package}.{name}"), name)
    assert inspect.isfunction(function) and getattr(importlib.import_module(package), name) is function
