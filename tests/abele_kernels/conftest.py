import pytest

from abele_kernels import available_kernels


@pytest.fixture(params=available_kernels())
def kernel(request, monkeypatch):
    """Runs the test on each path that this machine has."""
    monkeypatch.setenv("ABELE_KERNEL", request.param)
    return request.param


@pytest.fixture(params=[name for name in available_kernels() if name != "xla"])
def native_kernel(request, monkeypatch):
    """For the edges of tiles, which plain JAX does not have and is slow to compile."""
    monkeypatch.setenv("ABELE_KERNEL", request.param)
    return request.param


@pytest.fixture(params=[True, False], ids=["transposed", "untransposed"])
def transposed(request):
    return request.param
