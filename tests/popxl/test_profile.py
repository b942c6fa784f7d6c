import json
from collections import Counter

import numpy as np
import pytest

import popxl
from popxl import ops
from tests.harness import load, store


def program():
    def layer(x, weight):
        with popxl.name_scope("attention"):
            return ops.tanh(x @ weight)

    ir = popxl.Ir()
    with ir.main_graph:
        source, x = load((128, 128))
        weight = popxl.variable(np.eye(128, dtype=np.float32))
        result = store(ops.repeat(ir.create_graph(layer, x, weight), 3, x, weight)[0])
    return ir, source, result


def test_the_trace_names_each_execution_of_an_op_in_the_first_ten_runs(tmp_path):
    ir, source, result = program()
    with popxl.Session(ir, profile=tmp_path / "trace.json") as session:
        for _ in range(11):
            y = session.run({source: np.ones((128, 128), np.float32)})[result]
    np.testing.assert_allclose(y, np.tanh(np.tanh(np.tanh(1))), rtol=1e-5)

    events = [e for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if e["ph"] == "X"]
    runs = [e for e in events if e["name"].startswith("Session.run")]
    assert [run["name"] for run in runs] == [f"Session.run {n}" for n in range(10)]
    products = [e for e in events if e["name"].startswith(("MatMul", "Tanh"))]
    assert set(Counter(e["name"] for e in products).values()) == {30}
    for event in products:
        assert "/attention/" in event["name"] and " at test_profile.py:" in event["name"]
        assert any(0 <= event["ts"] - run["ts"] <= run["dur"] for run in runs)


def test_a_path_that_cannot_be_written_is_refused_before_any_run(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing"):
        popxl.Session(program()[0], profile=tmp_path / "missing" / "trace.json")
