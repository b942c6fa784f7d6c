import pytest

import popart._internal.ir as pb
import popxl
from popxl.ops import utils
from tests.popxl.ops.building import ones

pytestmark = pytest.mark.usefixtures("in_main_graph")


def test_check_in_graph_names_the_keyword():
    assert utils.check_in_graph(popxl.gcg(), weight=ones(2)) is None
    with pytest.raises(TypeError, match="weight"):
        utils.check_in_graph(popxl.gcg(), weight=[1])
    with pytest.raises(ValueError, match="weight"):
        utils.check_in_graph(popxl.gir().create_empty_graph(), weight=ones(2))


def test_placements_are_compared_with_the_first_known_one():
    here = -ones(2)
    with popxl.io_tiles():
        on_io_tiles = -ones(2)
        with popxl.ipu(1):
            far = -ones(2)
    utils.check_tensor_ipu_and_tile_set(unused=ones(2), far=far)
    with pytest.raises(ValueError, match=r"here and far .* IPUs"):
        utils.check_tensor_ipu_and_tile_set(unused=ones(2), here=here, far=far)
    with pytest.raises(ValueError, match=r"here and other .* tile sets"):
        utils.check_tensor_ipu_and_tile_set(here=here, other=on_io_tiles)


def test_the_checks_take_no_tensor_by_position():
    with pytest.raises(Exception, match="by keyword"):
        utils.check_in_graph(popxl.gcg(), ones(2))
    with pytest.raises(Exception, match="by keyword"):
        utils.check_tensor_ipu_and_tile_set(ones(2))


def test_cast_if_needed():
    t = ones(2)
    assert utils.cast_if_needed(t, popxl.float32) is t
    assert utils.cast_if_needed(t, popxl.int32).dtype is popxl.int32


def test_handle_negative_axis_checks_no_range():
    assert [utils.handle_negative_axis(ones(2, 2), axis) for axis in (-3, -1, 5)] == [-1, 1, 5]


@pytest.mark.parametrize(
    ("convert", "value", "kind"),
    [
        (utils.convert_optional_float, 0.0, pb.OptionalFloat),
        (utils.convert_optional_int, 3, pb.OptionalInt),
        (utils.convert_optional_dtype, popxl.float16, pb.OptionalDataType),
        (utils.convert_optional_int64_list, [1, 2], pb.OptionalInt64Vector),
    ],
)
def test_optionals(convert, value, kind):
    assert (convert(value), convert(None)) == (kind(value), kind())
    assert convert(value) != convert(None)
