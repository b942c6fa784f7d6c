import pytest

import popart
import popxl
from popxl import in_sequence, ops
from tests.harness import store


def read_then_write(x):
    _ = x * 2
    x += 1


def store_the_old_handle(x):
    x += 1
    store(x)


def write_twice(x):
    ops.relu_(x), ops.relu_(x)


def overlapping_views(x):
    ops.relu_(ops.slice_(x, 0, 2)), ops.relu_(ops.slice_(x.reshape_((2, 2)).T_, 1, 2))


def write_through_a_concat(x):
    ops.relu_(ops.concat_([ops.init((1,), x.dtype), x])), store(x)


def two_blocks(x):
    in_sequence()(ops.relu_)(x), in_sequence()(store)(x)


@in_sequence()
def adjacent_unordered_blocks(x):
    in_sequence(False)(ops.relu_)(x), in_sequence(False)(store)(x)


@in_sequence()
def chain_forgotten(x):
    ops.relu_(x), in_sequence("pass")(ops.init)((), x.dtype), store(x)


def inside_a_call(x):
    ops.call(popxl.gir().create_graph(read_then_write, x), x)


def store_the_result(x):
    store(ops.add_(x, x * 2))


def only_a_view(x):
    x.reshape_((2, 2)), ops.relu_(x)


def disjoint_views(x):
    ops.relu_(ops.slice_(x, 0, 1)), store(ops.slice_(x.reshape_((2, 2)).T_, 1, 2))


@in_sequence()
def unordered_reads_between_writes(x):
    ops.relu_(x)
    with in_sequence(False):
        store(x), store(x)
    ops.relu_(x)


def ordered_by_a_chain_and_then_by_data(x):
    with in_sequence():
        store(x)
        one = ops.init((), x.dtype)
    x += one


def written_by_a_call(x):
    def bump(x: popxl.TensorByRef):
        x += 1

    ops.call(popxl.gir().create_graph(bump, x), x), store(x)


@pytest.mark.parametrize(
    "build",
    [
        read_then_write,
        store_the_old_handle,
        write_twice,
        overlapping_views,
        write_through_a_concat,
        two_blocks,
        adjacent_unordered_blocks,
        chain_forgotten,
        inside_a_call,
    ],
)
def test_ambiguous_programs_are_refused(ir, build):
    build(popxl.variable([1.0, 2.0, 3.0, 4.0]))
    with pytest.raises(popart.popart_exception, match=r"(?s)^Inplacing ambiguity detected\..*test_ambiguity"):
        popxl.Session(ir)


@pytest.mark.parametrize(
    "build",
    [
        in_sequence()(read_then_write),
        store_the_result,
        only_a_view,
        disjoint_views,
        unordered_reads_between_writes,
        ordered_by_a_chain_and_then_by_data,
        written_by_a_call,
    ],
)
def test_ordered_programs_are_accepted(ir, build):
    build(popxl.variable([1.0, 2.0, 3.0, 4.0]))
    assert popxl.Session(ir).ir is ir


def test_without_the_check_ops_run_in_the_order_made(ir):
    ir._pb_ir.getSessionOptions().enableInplaceAmbiguityChecking = False
    x = popxl.variable(1)
    before = store(x)
    x += 1
    after = store(x)
    with popxl.Session(ir) as session:
        assert session.run() == {before: 1, after: 2}
