import runpy

import numpy as np
import pytest

import popxl
from popxl_addons import debugging
from tests.harness import evaluate


def imported_at(level, monkeypatch):
    monkeypatch.setenv("MODEL_LOG_LEVEL", level)
    names = runpy.run_path(debugging.__file__)
    return names["print_tensor"], names["print_text"]


def test_nothing_is_added_by_default(monkeypatch):
    print_tensor, print_text = imported_at("", monkeypatch)
    with popxl.Ir().main_graph as graph:
        t = popxl.constant(1)
        assert print_tensor(t, "title") is t
        print_text("text", 3, "TRACE")
    assert graph.tensors == (t,)


def test_levels_at_or_above_the_threshold_print(monkeypatch, capfd):
    print_tensor, print_text = imported_at("DEBUG", monkeypatch)

    def build(x):
        print_text("unseen", level="TRACE")
        print_text("bare")
        print_text("number", 41, "WARN")
        print_text("tensor", x + 1)
        return print_tensor(x, "value")

    assert evaluate(build, np.int32([77])) == 77
    printed = capfd.readouterr().err
    assert "unseen" not in printed
    places = [printed.index(text) for text in ("bare", "number", "41", "tensor", "78", "value", "77")]
    assert places == sorted(places)


@pytest.mark.parametrize(
    ("threshold", "level", "named"), [("LOUD", "INFO", "MODEL_LOG_LEVEL"), ("INFO", "LOUD", "level")]
)
def test_an_unknown_level_is_refused(threshold, level, named, monkeypatch):
    _, print_text = imported_at(threshold, monkeypatch)
    with pytest.raises(ValueError, match=f"{named} must be one of TRACE"):
        print_text("text", level=level)
