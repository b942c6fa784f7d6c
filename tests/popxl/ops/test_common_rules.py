"""The rules that hold for every op: the checks on operands, and what float8 can be given to."""

from typing import NamedTuple

import numpy as np
import pytest

import popxl
from popart import popart_exception
from popxl import ops
from popxl.ops import collectives, var_updates


class Operand(NamedTuple):
    """Stands for a tensor, so that a call can be made in any graph."""

    shape: tuple
    dtype: popxl.dtype = popxl.float32


NUMBER, VECTOR, MATRIX, IMAGE = (Operand((2,) * rank) for rank in (0, 1, 2, 4))
INDEX, INDICES, SEED = Operand((), popxl.int32), Operand((2,), popxl.int32), Operand((2,), popxl.uint32)
BYTES = Operand((2, 2, 2, 2), popxl.float8_143)


def calls(module, names, *arguments):
    return {getattr(module, name): arguments for name in names.split()}


MOVING = {
    **calls(ops, "detach detach_ flatten flatten_ identity io_tile_copy print_tensor squeeze", MATRIX),
    **calls(ops, "transpose transpose_", MATRIX),
    **calls(ops, "reshape reshape_", MATRIX, (4,)),
    **calls(ops, "slice slice_ split subsample ipu_copy", MATRIX, 1),
    **calls(ops, "gather tied_gather groupedgather", MATRIX, INDICES),
    **calls(ops, "scatter", MATRIX, INDICES, MATRIX),
    **calls(ops, "where", Operand((2,), popxl.int32), MATRIX, MATRIX),
    **calls(ops, "dynamic_slice", MATRIX, INDEX, [0], [1], True),
    **calls(ops, "dynamic_update dynamic_update_", MATRIX, INDEX, VECTOR, [0], [1], True),
    **calls(collectives, "replicated_all_gather replicated_slice replica_sharded_slice", MATRIX),
    **calls(var_updates, "accumulator_zero_", MATRIX),
    **calls(var_updates, "copy_var_update_", MATRIX, MATRIX),
}
COMPUTING = {
    **calls(ops, "abs ceil clip cos exp exp_ floor log negate sign sin sqrt tanh", MATRIX),
    **calls(ops, "gelu gelu_ geluerf geluerf_ relu relu_ swish swish_", MATRIX),
    **calls(ops, "isfinite isinf isnan argmax argmin cumsum lamb_square", MATRIX),
    **calls(ops, "l1 l2 logsum logsumexp max mean median min prod sum sumsquare", MATRIX),
    **calls(ops, "add add_ div fmod maximum mul sub equal greater", MATRIX, MATRIX),
    **calls(ops, "scaled_add scaled_add_", MATRIX, MATRIX),
    **calls(ops, "increment_mod increment_mod_", MATRIX, 1, 2),
    **calls(ops, "softmax", MATRIX, 1),
    **calls(ops, "topk", MATRIX, 1, 0, True, True),
    **calls(ops, "scatter_reduce", MATRIX, INDICES, "sum", MATRIX),
    **calls(ops, "conv conv_transpose", IMAGE, IMAGE),
    **calls(ops, "average_pool max_pool", IMAGE, (2, 2)),
    **calls(ops, "interpolate", IMAGE),
    **calls(ops, "roi_align", IMAGE, Operand((2, 4)), INDICES, (1, 1), 1.0, 1),
    **calls(ops, "group_norm", MATRIX, VECTOR, VECTOR, 1),
    **calls(ops, "layer_norm", MATRIX, VECTOR, VECTOR),
    **calls(ops, "batch_norm_inference", IMAGE, *[VECTOR] * 4),
    **calls(ops, "nll_loss nll_loss_with_softmax_grad", MATRIX, INDICES),
    **calls(ops, "dropout", MATRIX, SEED, 0.5),
    **calls(ops, "shaped_dropout", MATRIX, SEED, (2,), 0.5),
    **calls(collectives, "replicated_all_reduce replicated_all_reduce_ replicated_reduce_scatter", MATRIX),
    **calls(var_updates, "accumulate_ accumulate_square_", MATRIX, MATRIX),
    **calls(var_updates, "accumulate_mean_ accumulate_moving_average_", MATRIX, MATRIX, 0.5),
    **calls(var_updates, "accumulate_moving_average_square_", MATRIX, MATRIX, 0.5),
    **calls(var_updates, "accumulator_scale_", MATRIX, 0.5),
    **calls(var_updates, "sparse_accumulate_", MATRIX, MATRIX, INDICES, 0, 0.5, MATRIX),
    **calls(var_updates, "adam_updater lamb_updater adamax_updater", *[MATRIX] * 3, INDEX, 0.1, 0.9, 0.9),
    **calls(var_updates, "adam_var_update", MATRIX, MATRIX, NUMBER, NUMBER),
}
SCALED = {
    **calls(ops, "matmul_pow2scaled conv_pow2scaled conv_transpose_pow2scaled", BYTES, BYTES, INDEX),
    **calls(ops, "pow2scale_cast_to_fp8", MATRIX, INDEX, popxl.float8_143),
    **calls(ops, "pow2scale_cast_from_fp8", BYTES, INDEX, popxl.float32),
}
CALLS = {
    **MOVING,
    **COMPUTING,
    **SCALED,
    **calls(ops, "log2 logical_not", MATRIX),
    **calls(ops, "logical_and logical_or matmul", MATRIX, MATRIX),
    **calls(ops, "cast", MATRIX, popxl.int32),
    **calls(ops, "histogram", MATRIX, [1], True),
    **calls(ops, "random_normal random_uniform", SEED, (2,)),
    **calls(ops, "split_random_seed", SEED),
}


def each_of(functions):
    return pytest.mark.parametrize("function", functions, ids=lambda function: function.__name__)


def made(arguments):
    return [ops.init(*argument) if isinstance(argument, Operand) else argument for argument in arguments]


def with_one_replaced(function, replacement):
    """The arguments of `function`, once for each of its tensors, with `replacement(operand)` for that."""
    arguments = CALLS[function]
    for index, argument in enumerate(arguments):
        if isinstance(argument, Operand):
            yield made([*arguments[:index], replacement(argument), *arguments[index + 1 :]])


@pytest.mark.usefixtures("in_main_graph")
class TestOperands:
    @each_of(CALLS)
    def test_host_data_is_refused(self, function):
        for arguments in with_one_replaced(function, lambda operand: np.ones(operand.shape)):
            with pytest.raises(TypeError, match=r"must be a popxl\.Tensor"):
                function(*arguments)

    @each_of(CALLS)
    def test_a_tensor_of_another_graph_is_refused(self, function):
        def foreign(operand):
            with popxl.gir().create_empty_graph():
                return ops.init(*operand)

        for arguments in with_one_replaced(function, foreign):
            with pytest.raises(ValueError, match="not in the graph"):
                function(*arguments)

    @each_of(CALLS)
    @pytest.mark.parametrize(
        ("context", "message"), [(lambda: popxl.ipu(1), "IPUs"), (popxl.io_tiles, "tile sets")]
    )
    def test_they_share_a_placement(self, function, context, message):
        def distant(operand):
            with context():
                return ops.init(*operand)

        operands = [argument for argument in CALLS[function] if isinstance(argument, Operand)]
        compared = len(operands) - (function in SCALED)
        for index, arguments in enumerate(with_one_replaced(function, distant)):
            if index < compared > 1 and function is not var_updates.adam_var_update:
                with pytest.raises(ValueError, match=message):
                    function(*arguments)
            else:
                function(*arguments)


def call_on_float8(function):
    def narrowed(argument):
        is_float = isinstance(argument, Operand) and argument.dtype is popxl.float32
        return argument._replace(dtype=popxl.float8_152) if is_float else argument

    function(*made(map(narrowed, CALLS[function])))


@each_of(COMPUTING)
def test_the_bytes_of_float8_are_never_taken_for_numbers(function):
    with popxl.Ir().main_graph as graph:
        call_on_float8(function)
    with pytest.raises(popart_exception, match="pow2scale_cast_from_fp8"):
        popxl.Session(graph.ir)


def test_float8_can_be_moved():
    with popxl.Ir(2).main_graph as graph:
        for function in MOVING:
            call_on_float8(function)
    popxl.Session(graph.ir, "ipu_model")
    assert len(graph.tensors) > 2 * len(MOVING)
