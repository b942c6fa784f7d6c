import subprocess
import sys

import pytest

import popxl
import popxl.testing

SUBMODULES = "ops transforms dtypes tensor utils fp8_utils context errors streams graph ir module session"


def test_import_alone_reaches_the_submodules_and_no_heavy_library():
    names = [*SUBMODULES.split(), "random_seed", "replica_grouping", "tensorlocation"]
    code = (
        f"import popxl, sys; assert all(type(getattr(popxl, n)) is type(sys) for n in {names});"
        "assert not {'torch', 'transformers', 'huggingface_hub', 'typer'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_functions_hide_the_submodules_of_the_same_name():
    from popxl.remote_buffer import RemoteBuffer, remote_buffer
    from popxl.transforms.autodiff import GradGraphInfo, autodiff
    from popxl.transforms.decompose_sum import decompose_sum
    from popxl.transforms.merge_exchange import merge_exchange

    assert (popxl.remote_buffer, popxl.RemoteBuffer) == (remote_buffer, RemoteBuffer)
    assert (popxl.transforms.autodiff, popxl.transforms.GradGraphInfo) == (autodiff, GradGraphInfo)
    assert (popxl.transforms.merge_exchange, popxl.transforms.decompose_sum) == (
        merge_exchange,
        decompose_sum,
    )


def test_star_imports_bring_no_module_that_would_hide_another():
    names = {}
    exec("from popxl import *; from popxl.ops import *", names)
    assert {"Ir", "variable", "matmul", "collectives"} <= names.keys()
    assert not {"random", "ir", "session", "Variable"} & names.keys()


@pytest.mark.parametrize(
    ("cls", "error"),
    [
        (popxl.Graph, TypeError),
        (popxl.dtype, TypeError),
        (popxl.transforms.GradGraphInfo, TypeError),
        (popxl.transforms.ExpectedConnection, TypeError),
        (popxl.Tensor, RuntimeError),
        (popxl.tensor.Variable, RuntimeError),
        (popxl.tensor.Constant, RuntimeError),
        (popxl.ReplicaGrouping, RuntimeError),
        (popxl.HostToDeviceStream, NotImplementedError),
        (popxl.DeviceToHostStream, NotImplementedError),
        (popxl.TensorByRef, NotImplementedError),
    ],
)
def test_classes_that_cannot_be_constructed(cls, error):
    with pytest.raises(error):
        cls()


def test_tensor_location_is_read_only():
    location = popxl.TensorLocation(popxl.TensorStorage.OffChip)
    assert location.storage is popxl.TensorStorage.OffChip
    assert location.replicated_tensor_sharding is popxl.ReplicatedTensorSharding.Off
    with pytest.raises(AttributeError):
        location.storage = popxl.TensorStorage.OnChip


def test_lists_of_dtypes():
    unsigned = popxl.testing.get_all_int_dtypes(include_signed=False)
    assert unsigned == [popxl.uint8, popxl.uint16, popxl.uint32, popxl.uint64]
    assert [d.name for d in popxl.testing.get_all_dtypes()[3:]] == [
        "int64",
        *(d.name for d in unsigned),
        *["float8_143", "float8_152", "float16", "float32", "float64", "complex64", "complex128"],
    ]
