import pytest

import popxl


@pytest.fixture
def ir():
    """A new Ir whose main graph is current."""
    ir = popxl.Ir()
    with ir.main_graph:
        yield ir


@pytest.fixture
def shared_cache(tmp_path_factory, monkeypatch):
    """One cache folder for the whole run, so that the default model is calibrated once."""
    folder = tmp_path_factory.getbasetemp() / "shared-cache"
    monkeypatch.setenv("ABELE_CACHE_DIR", str(folder))
    return folder
