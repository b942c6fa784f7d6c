import pytest

from tests.abele.cli.conftest import run  # noqa: F401
from tests.abele.small_models import make_model


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """One for all these tests, so that they compile calibration's programs once."""
    folder = tmp_path_factory.getbasetemp() / "quantization-cache"
    monkeypatch.setenv("ABELE_CACHE_DIR", str(folder))
    return folder


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """The folder of a Llama that no test changes, and transformers' model of it."""
    folder = tmp_path_factory.mktemp("small")
    return folder, make_model(folder)
