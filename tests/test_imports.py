"""What importing the packages brings in."""

import subprocess
import sys

import pytest

REFERENCES = {"torch", "transformers", "torch_npu", "sklearn", "wandb"}
APPLICATION = {"abele", "huggingface_hub", "tokenizers", "safetensors", "jinja2", "typer", "rich"}


@pytest.mark.parametrize(
    ("imported", "unwanted"),
    [("popxl, popart, popdist, popxl_addons", REFERENCES | APPLICATION), ("abele.cli", REFERENCES)],
)
def test_no_unwanted_library_is_imported(imported, unwanted):
    code = f"import sys, {imported}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not unwanted & set(loaded.split())
