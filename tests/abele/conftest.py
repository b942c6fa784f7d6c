import pytest

from abele.network import programs
from tests.abele.small_models import make_model


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache folder, in place of the user's."""
    monkeypatch.setenv("ABELE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session", autouse=True)
def shared_programs(tmp_path_factory):
    """Compiled programs outlive a test's cache, since most tests need the same few."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(programs, "cache_folder", tmp_path_factory.getbasetemp)
        yield


@pytest.fixture
def folder(tmp_path):
    """A small random Llama, which the test may damage."""
    make_model(tmp_path / "small")
    return tmp_path / "small"
