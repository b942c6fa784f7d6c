import pytest

import popxl


@pytest.fixture
def in_main_graph():
    """Runs a test inside the main graph of a new Ir."""
    with popxl.Ir().main_graph:
        yield
