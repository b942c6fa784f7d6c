"""Choosing the path that runs."""

import subprocess
import sys

import jax
import pytest

from abele_kernels import available_kernels, int4_matmul, kernel_name
from tests.abele_kernels.int4_reference import random_weights, random_x


def traced_product():
    weights = random_weights(3, 1, 16)
    return str(
        jax.make_jaxpr(lambda x: int4_matmul(x, *weights, transposed=True))(random_x(1, weights, True))
    )


def test_default_is_the_widest_instruction_set(monkeypatch):
    monkeypatch.delenv("ABELE_KERNEL", raising=False)
    assert available_kernels()[:-2] in [("avx512", "avx2"), ("avx512f", "avx2"), ("avx2",), ("neon",), ()]
    assert available_kernels()[-2:] == ("portable", "xla")
    with jax.default_device(jax.devices("cpu")[0]):
        assert kernel_name() == available_kernels()[0]


def test_environment_forces_a_path(kernel):
    with jax.default_device("cpu"):
        assert kernel_name() == kernel
    assert (f"'{kernel}'" in traced_product()) == (kernel != "xla")


def test_other_devices_use_plain_jax():
    with jax.default_device("tpu"):
        assert kernel_name() == "xla"


@pytest.mark.parametrize(
    "name", sorted({"sse9", "avx512", "avx512f", "avx2", "neon"} - set(available_kernels()))
)
@pytest.mark.parametrize("use", [kernel_name, traced_product])
def test_unknown_or_unsupported_path_is_refused(monkeypatch, name, use):
    monkeypatch.setenv("ABELE_KERNEL", name)
    with pytest.raises(ValueError, match=f"ABELE_KERNEL='{name}'.*portable"):
        use()


def test_import_leaves_jax_open_to_configuration():
    # JAX refuses this setting once a backend has started.
    program = "import abele_kernels, jax; jax.config.update('jax_num_cpu_devices', 3); "
    program += "print(len(jax.devices('cpu')))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "3\n"
