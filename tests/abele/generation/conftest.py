"""One small model, and its compiled programs, for all these tests."""

import shutil
from types import SimpleNamespace

import pytest

import abele
from tests.abele.small_models import edit_json, make_model


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    root = tmp_path_factory.mktemp("generation")
    reference = make_model(root / "model", max_position_embeddings=320)
    return SimpleNamespace(folder=root / "model", cache=root / "cache", reference=reference)


@pytest.fixture(autouse=True)
def cache(small, monkeypatch):
    monkeypatch.setenv("ABELE_CACHE_DIR", str(small.cache))
    return small.cache


@pytest.fixture(scope="session")
def model(small):
    return abele.load(small.folder, quantize=False)


@pytest.fixture
def configured(small, tmp_path):
    """Loads a copy of the model, with changes to its generation_config.json."""

    def load(**changes):
        shutil.copytree(small.folder, tmp_path / "copy", dirs_exist_ok=True)
        edit_json(tmp_path / "copy" / "generation_config.json", **changes)
        return abele.load(tmp_path / "copy", quantize=False)

    return load
