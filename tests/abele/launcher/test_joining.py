import jax
import pytest

from abele.launcher.joining import may_come_from_a_peer
from popxl.errors import popart_runtime_error, poplar_application_runtime_error, poplar_runtime_error


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (poplar_runtime_error("Connection closed"), True),
        (jax.errors.JaxRuntimeError("Connection closed"), True),
        (poplar_application_runtime_error("A scale is out of range."), False),
        (popart_runtime_error("The instances must build the same programs."), False),
        (ValueError("Gloo is mentioned by the script itself."), False),
    ],
)
def test_only_a_run_that_broke_off_waits_for_news_of_a_peer(error, expected):
    wrapper = SystemExit(1)
    wrapper.__context__ = error
    assert may_come_from_a_peer(error) is may_come_from_a_peer(wrapper) is expected
