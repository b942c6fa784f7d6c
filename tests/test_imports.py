"""What importing the packages brings in."""

import subprocess
import sys

import pytest

import abele

REFERENCES = {"torch", "transformers", "torch_npu", "sklearn", "wandb"}
LANGUAGE_MODELS = {"huggingface_hub", "tokenizers", "safetensors", "jinja2"}


@pytest.mark.parametrize(
    ("statement", "unwanted"),
    [
        ("import popxl, popart, popdist, popxl_addons", LANGUAGE_MODELS | {"abele", "typer", "rich"}),
        ("import abele.cli.run", LANGUAGE_MODELS | {"jax"}),
        ("from abele import *", set()),
    ],
)
def test_no_unwanted_library_is_imported(statement, unwanted):
    code = f"import sys; {statement}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not (unwanted | REFERENCES) & set(loaded.split())


def test_public_names_are_listed_and_others_are_missing():
    assert set(abele.__all__) <= set(dir(abele))
    assert not hasattr(abele, "importer")
