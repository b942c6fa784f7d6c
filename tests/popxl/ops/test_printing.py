from functools import partial

import numpy as np
import pytest

import popxl
from popxl import ops
from tests.harness import evaluate, gradients


def test_layouts(capfd):
    x = np.float32([[1.5, -2], [300, 0.25]])
    layouts = [
        ({"float_format": "fixed", "digits": 1}, "[[1.5 -2.0] [300.0 0.2]]"),
        ({"float_format": "scientific", "digits": 2}, "[[1.50e+00 -2.00e+00] [3.00e+02 2.50e-01]]"),
        (
            {"digits": 0, "separator": ",", "open_bracket": "(", "close_bracket": ")"},
            "((1.5,-2.0), (300.0,0.25))",
        ),
    ]

    def build(t):
        ops.print_tensor(t, "silent", print_self=False)
        return [ops.print_tensor(t, "x", **settings) for settings, _ in layouts]

    np.testing.assert_array_equal(evaluate(build, x), [x] * 3)
    out, err = capfd.readouterr()
    assert out == ""
    assert " ".join(err.split()) == " ".join(f"x: {text}" for _, text in layouts)


def test_summarising_and_wrapping(capfd):
    def build(t):
        ops.print_tensor(t, "short", summarise_threshold=10, edge_items=2, digits=0)
        ops.print_tensor(t, "long", summarise_threshold=0, max_line_width=0)
        return ops.print_tensor(t, "wrapped", summarise_threshold=0, max_line_width=30)

    evaluate(build, np.arange(2000, dtype=np.int32))
    short, long, _, *wrapped = capfd.readouterr().err.splitlines()
    assert short == "short: [0 1 ... 1998 1999]"
    assert long.removeprefix("long: [").removesuffix("]").split() == [str(i) for i in range(2000)]
    assert 25 < max(map(len, wrapped)) <= 30


def test_the_default_title_and_float8_values(capfd):
    evaluate(lambda: ops.print_tensor(popxl.constant(-3.0, popxl.float8_143, "w")))
    assert capfd.readouterr().err == "print_w: -3.\n"


def test_every_execution_prints_in_order_though_nothing_uses_the_result(capfd):
    def body(i):
        ops.print_tensor(i, "i")
        ops.print_tensor(popxl.constant(7), "same")
        return i + 1

    ir = popxl.Ir()
    with ir.main_graph:
        start = popxl.constant(0)
        ops.repeat(ir.create_graph(body, start), 2, start)
    with popxl.Session(ir) as session:
        for _ in range(2):
            session.run()
            assert capfd.readouterr().err == "i: 0\nsame: 7\ni: 1\nsame: 7\n"


def test_only_the_replicas_that_take_a_branch_print(capfd):
    def build(condition, t):
        then, otherwise = (t.ir.create_graph(ops.print_tensor, t, title) for title in ("yes", "no"))
        return ops.conditional(condition, then, otherwise, [t], [t])

    evaluate(build, np.array([True, False, True]), np.int32([10, 11, 12]), replicas=3)
    assert capfd.readouterr().err == "yes (replica 0): 10\nyes (replica 2): 12\nno (replica 1): 11\n"


@pytest.mark.parametrize(("print_gradient", "text"), [(True, "y_gradient: [5.]\n"), (False, "")])
def test_gradients_pass_through(capfd, print_gradient, text):
    printing = partial(ops.print_tensor, title="y", print_self=False, print_gradient=print_gradient)
    assert gradients(printing, [np.float32([1])], [np.float32([5])]) == [5]
    assert capfd.readouterr().err == text


@pytest.mark.parametrize(
    ("setting", "value", "error"),
    [("separator", ", ", ValueError), ("open_bracket", "", ValueError), ("float_format", "hex", KeyError)],
)
def test_errors(setting, value, error):
    with popxl.Ir().main_graph, pytest.raises(error, match=setting):
        ops.print_tensor(popxl.constant(1), **{setting: value})
