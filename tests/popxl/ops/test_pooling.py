from functools import partial

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.errors import popart_exception
from tests.harness import evaluate, gradients


def test_every_tied_maximum_gets_the_whole_gradient():
    x = np.float32([[[[5, 5, 1], [0, 5, 5]]]])
    (dx,) = gradients(partial(ops.max_pool, kernel_size=(2, 2)), [x], [np.float32([[[[1, 10]]]])])
    assert dx.tolist() == [[[[1, 11, 0], [0, 11, 10]]]]


def test_padding_never_counts():
    def build(t):
        return [pool(t, (2,), padding=(1, 1)) for pool in (ops.average_pool, ops.max_pool)]

    average, maximum = evaluate(build, np.float32([[[-2, -4]]]))
    assert (average.ravel().tolist(), maximum.ravel().tolist()) == ([-2, -3, -4], [-2, -2, -4])


def test_ceil_mode_keeps_a_window_that_starts_in_the_padding():
    pool = partial(ops.average_pool, kernel_size=(2,), stride=(2,), padding=(1, 1), ceil_mode=True)
    assert evaluate(pool, np.float32([[[1, 2, 4]]])).ravel().tolist() == [1, 3, 0]


def test_other_pad_types_ignore_padding_and_ceil_mode():
    with popxl.Ir().main_graph:
        t = ops.init((1, 1, 7, 8), popxl.float32)
        pool = partial(ops.max_pool, t, (2, 3), (3, 3), (1, 1, 1, 1), ceil_mode=True)
        assert pool(auto_pad="valid").shape == (1, 1, 2, 2)
        assert pool(auto_pad="same_upper").shape == (1, 1, 3, 3)


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"kernel_size": (2,)}, popart_exception),
        ({"auto_pad": "same"}, KeyError),
        ({"storage_order": "column"}, popart_exception),
        ({"storage_order": "diagonal"}, KeyError),
    ],
)
def test_bad_settings_are_refused(settings, error):
    with popxl.Ir().main_graph, pytest.raises(error, match=next(iter(settings))):
        ops.max_pool(ops.init((1, 1, 4, 4), popxl.float32), **{"kernel_size": (2, 2), **settings})


@pytest.mark.parametrize(("setting", "extent"), [("out_pads", 5), ("in_dilations", 6)])
def test_settings_that_only_change_the_shape_do_not_compile(setting, extent):
    with popxl.Ir().main_graph as graph:
        y = ops.average_pool(ops.init((1, 1, 4), popxl.float32), (2,), **{setting: (2,)})
    assert y.shape == (1, 1, extent)
    with pytest.raises(popart_exception, match=setting):
        popxl.Session(graph.ir)
