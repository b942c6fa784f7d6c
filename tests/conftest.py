import pytest

import popxl


@pytest.fixture
def ir():
    """A new Ir whose main graph is current."""
    ir = popxl.Ir()
    with ir.main_graph:
        yield ir
