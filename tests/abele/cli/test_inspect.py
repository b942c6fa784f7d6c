import sys

import pytest

from tests.abele.viewer.programs import data_of

BUILDER = """
import popxl

def build(name):
    ir = popxl.Ir()
    with ir.main_graph:
        weight = popxl.variable([1.0], name=name)
        weight += 1
    return ir
"""

TWO_SESSIONS = """
import sys
import popxl
from inspected_builder import build

if __name__ == "__main__":
    for name in sys.argv[2:]:
        try:
            with popxl.Session(build(name)) as session:
                session.run()
        except Exception:
            pass
        print("ran", name)
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Writes a script beside a module that it can import, in the working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "inspected_builder.py").write_text(BUILDER)

    def write(text):
        (tmp_path / "model.py").write_text(text, "utf-8-sig", newline="\r\n")
        return "model.py"

    return write


def variables(path):
    return [v["name"] for v in data_of(path.read_text("utf-8"))["variables"]]


@pytest.mark.parametrize(("session", "name", "ran"), [(1, "a", ""), (2, "b", "ran a\n")])
def test_the_script_stops_at_the_chosen_session(run, script, tmp_path, session, name, ran):
    result = run("inspect", script(TWO_SESSIONS), "--session", session, "--", "--names", "a", "b")
    assert result[:2] == (0, f"{ran}Wrote report.html\n")
    assert variables(tmp_path / "report.html") == [name]


def test_a_script_that_only_builds(run, script, tmp_path):
    text = BUILDER + "build('only')\npopxl.Ir()\nimport os\nos.chdir('..')\nraise SystemExit(0)"
    assert run("inspect", script(text), "--output", "out.html")[0] == 0
    assert variables(tmp_path / "out.html") == ["only"]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", [], "made no popxl.Session"),
        (TWO_SESSIONS, ["--session", 3], "no Session number 3"),
        (BUILDER, ["--output", "model.py"], "would replace model.py"),
        (BUILDER, ["--output", "missing/report.html"], "no folder missing"),
        ("raise SystemExit('no data')", [], "no data"),
    ],
)
def test_refusals(run, script, tmp_path, text, options, message):
    assert message in run("inspect", script(text), *options)[0]
    assert not (tmp_path / "report.html").exists()
