import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.errors import popart_exception
from tests.harness import evaluate


def test_positions_and_their_rounding():
    examples = [
        (2, "nearest", "round_prefer_floor", "asymmetric", [0, 0, 10, 10, 20, 20, 30, 30]),
        (2, "nearest", "round_prefer_ceil", "asymmetric", [0, 10, 10, 20, 20, 30, 30, 30]),
        (2, "nearest", "floor", "half_pixel", [0, 0, 0, 10, 10, 20, 20, 30]),
        (2, "nearest", "ceil", "half_pixel", [0, 10, 10, 20, 20, 30, 30, 30]),
        (0.25, "linear", "floor", "half_pixel", [15]),
        (0.25, "linear", "floor", "pytorch_half_pixel", [0]),
        (0.25, "linear", "floor", "align_corners", [0]),
        # The factor itself spaces the positions, not the ratio of the extents.
        (0.625, "linear", "floor", "align_corners", [0, 20]),
    ]

    def build(t):
        return [ops.interpolate(t, (factor,), *modes) for factor, *modes, _ in examples]

    found = evaluate(build, np.float32([0, 10, 20, 30]))
    assert [y.tolist() for y in found] == [wanted for *_, wanted in examples]


def test_extents_are_computed_in_float32():
    with popxl.Ir().main_graph:
        assert ops.interpolate(ops.init((100,), popxl.float32), (0.29,)).shape == (29,)


def regions(t, boxes=(1, 4), ratio=1):
    return ops.roi_align(t, ops.init(boxes, popxl.float32), popxl.constant([0]), (2, 2), 1.0, ratio)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda t: ops.interpolate(t, (2, 2)), popart_exception, "scale_factor"),
        (lambda t: ops.interpolate(t, mode="bilinear"), ValueError, "`mode`"),
        (lambda t: ops.interpolate(t, nearest_mode="round"), ValueError, "nearest_mode"),
        (lambda t: ops.interpolate(t, coordinate_transformation_mode=""), ValueError, "coordinate"),
        (lambda t: regions(t[0]), popart_exception, "roi_align needs"),
        (lambda t: regions(t, boxes=(4,)), popart_exception, "roi_align needs"),
    ],
)
def test_bad_arguments_are_refused(build, error, message):
    with popxl.Ir().main_graph, pytest.raises(error, match=message):
        build(ops.init((1, 1, 4, 4), popxl.float32))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda t: ops.interpolate(t, coordinate_transformation_mode="tf_crop_and_resize"), "needs a region"),
        (lambda t: ops.interpolate(t, (1, 1, 1, 0.1)), "leaves nothing"),
        (lambda t: regions(t, ratio=0), "sampling_ratio"),
        (lambda t: regions(t, boxes=(1, 5)), "boxes"),
    ],
)
def test_what_builds_but_does_not_compile(build, message):
    with popxl.Ir().main_graph as graph:
        build(ops.init((1, 1, 4, 4), popxl.float32))
    with pytest.raises(popart_exception, match=message):
        popxl.Session(graph.ir)
