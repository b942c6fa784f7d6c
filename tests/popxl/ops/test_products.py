from functools import partial

import numpy as np
import pytest

import popart._internal.ir as _ir
import popxl
from popart import popart_exception
from popxl import ops
from tests.harness import evaluate, gradients
from tests.popxl.ops.building import ones


@pytest.mark.parametrize(
    ("x", "output_type", "expected"),
    [
        (np.float16([300, 1]), popxl.float32, np.float32(90001)),
        (np.int8([100, -100]), popxl.int32, np.int32(20000)),
        (np.uint8([200, 200]), popxl.float16, np.float16(np.inf)),
        (np.int32([50000, 1]), popxl.float32, np.float32(2500000001)),
        (np.int8([100, -100]), None, np.int8(20000 % 256)),
    ],
)
def test_the_result_does_not_pass_through_the_operands_type(x, output_type, expected):
    found = evaluate(partial(ops.matmul, output_type=output_type), x, x)
    np.testing.assert_array_equal(found, expected, strict=True)


def test_each_gradient_has_its_operands_dtype():
    lhs, rhs, dy = np.float16([[1, 2]]), np.float32([[3], [4]]), np.float32([[0.5]])
    to_lhs, to_rhs = gradients(partial(ops.matmul, output_type=popxl.float32), [lhs, rhs], [dy])
    np.testing.assert_array_equal(to_lhs, np.float16([[1.5, 2]]), strict=True)
    np.testing.assert_array_equal(to_rhs, np.float32([[0.5], [1]]), strict=True)


@pytest.mark.usefixtures("in_main_graph")
class TestBuilding:
    @pytest.mark.parametrize(
        ("option", "given", "recorded"),
        [
            ("", None, "FLOAT"),
            ("Float", None, "FLOAT"),
            ("HALF", None, "HALF"),
            ("half", popxl.float32, "FLOAT"),
            ("unread", popxl.float16, "HALF"),
        ],
    )
    def test_the_partials_type_defaults_to_the_option(self, option, given, recorded):
        popxl.gir()._pb_ir.getSessionOptions().partialsTypeMatMuls = option
        ops.matmul(ones(2), ones(2), partials_type=given)
        (op,) = popxl.gcg()._pb_graph.getOps()
        assert op.getPartialsType() is _ir.op.MatMulPartialsType[recorded]

    def test_an_unknown_option_is_refused(self):
        popxl.gir()._pb_ir.getSessionOptions().partialsTypeMatMuls = "double"
        with pytest.raises(ValueError, match="partialsTypeMatMuls"):
            ops.matmul(ones(2), ones(2))

    @pytest.mark.parametrize(
        ("shapes", "settings", "error", "message"),
        [
            ([(), (2,)], {}, popart_exception, "scalar"),
            ([(2, 3), (4, 3)], {}, popart_exception, "transpose a PyTorch weight"),
            ([(2, 1, 1), (3, 1, 1)], {}, popart_exception, "do not broadcast"),
            ([(2,), (2,)], {"output_type": popxl.float8_143}, popart_exception, "float8"),
            ([(2,), (2,)], {"partials_type": popxl.int32}, ValueError, "partials_type"),
            ([(2,), (2,)], {"available_memory_proportion": "half"}, TypeError, "proportion"),
        ],
    )
    def test_errors(self, shapes, settings, error, message):
        with pytest.raises(error, match=message):
            ops.matmul(*(ones(*shape) for shape in shapes), **settings)

    def test_float8_is_refused(self):
        with pytest.raises(popart_exception, match="matmul_pow2scaled"):
            ops.matmul(ones(2), ops.init((2,), popxl.float8_143))
