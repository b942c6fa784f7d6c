import jax
import pytest

from popxl import ops
from popxl._compiler import lost_nan
from popxl._compiler.program import Program
from tests.harness import load, store


@pytest.mark.parametrize("has_relu", [False, True])
def test_a_softmax_alone_keeps_the_fast_reductions(ir, monkeypatch, has_relu):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    y = ops.softmax(load((4, 4))[1], 1)
    store(ops.softmax(ops.relu(y) if has_relu else y, 0))
    assert bool(lost_nan.cpu_options(Program(ir).lower().as_text())) == has_relu
