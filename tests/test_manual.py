"""The Python samples of the manual. Those of a page run in order, as one script."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def pages():
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        text = path.read_text()
        if samples := re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
            marks = pytest.mark.hub if "<!-- needs: hub -->" in text else ()
            yield pytest.param("\n".join(samples), id=path.name, marks=marks)


@pytest.mark.parametrize("code", list(pages()))
def test_the_samples_of_a_page_run(code, tmp_path, monkeypatch, shared_cache):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.py").write_text(code)
    runpy.run_path("page.py", run_name="__main__")
