import pytest

import popxl


def digits(text):
    return [int(digit) for digit in text]


@pytest.mark.parametrize(
    ("stride", "size", "assignment", "transposed"),
    [
        (1, 12, [0] * 12, (1, 1)),
        (1, 1, list(range(12)), (1, 12)),
        (1, 3, digits("000111222333"), (3, 4)),
        (4, 3, digits("012301230123"), (1, 4)),
        (2, 3, digits("010101232323"), digits("001122001122")),
        (3, 2, digits("012012345345"), digits("000111000111")),
    ],
)
def test_strided_groupings(stride, size, assignment, transposed):
    ir = popxl.Ir(12)
    grouping = ir.replica_grouping(stride, size)
    assert (grouping.stride, grouping.group_size, grouping.num_groups) == (stride, size, 12 // size)
    assert grouping.assignment == assignment
    assert grouping == ir.replica_grouping_from_assignments(assignment)
    assert (grouping.const_rg, grouping.to_device_map, grouping.to_host_map) == (grouping, None, None)
    flipped = grouping.transpose()
    assert ((flipped.stride, flipped.group_size) if flipped.is_const else flipped.assignment) == transposed


def test_defaults():
    ir = popxl.Ir(12)
    assert ir.replica_grouping().num_groups == 1
    assert ir.replica_grouping(stride=4).group_size == 3
    assert ir.replica_grouping(stride=4, group_size=1).stride == 1


@pytest.mark.parametrize(("stride", "size"), [(0, 1), (13, 1), (5, 1), (1, 0), (1, 13), (2, 4)])
def test_impossible_strides_and_sizes(stride, size):
    with pytest.raises(ValueError):
        popxl.Ir(12).replica_grouping(stride, size)


@pytest.mark.parametrize("assignment", ["0001", "0022", "1100", "001122"])
def test_impossible_assignments(assignment):
    with pytest.raises(ValueError):
        popxl.Ir(4).replica_grouping_from_assignments(digits(assignment))


@pytest.mark.parametrize(
    ("assignment", "refined", "to_device", "to_host"),
    [("000111000111", (1, 3), [0, 1, 0, 1], [0, 1]), ("0110", (1, 1), [0, 1, 1, 0], [0, 1])],
)
def test_irregular_groupings(assignment, refined, to_device, to_host):
    ir = popxl.Ir(len(assignment))
    grouping = ir.replica_grouping_from_assignments(digits(assignment))
    assert grouping.const_rg == ir.replica_grouping(*refined)
    assert (grouping.to_device_map, grouping.to_host_map) == (to_device, to_host)
    assert repr(grouping) == f"ReplicaGrouping(assignment={digits(assignment)})"
    with pytest.raises(NotImplementedError):
        _ = grouping.stride
    with pytest.raises(NotImplementedError):
        grouping._to_variable_settings("one_per_group")


def test_equality_and_description():
    grouping = popxl.Ir(4).replica_grouping(2)
    assert grouping != popxl.Ir(4).replica_grouping(2)
    assert repr(grouping) == "ReplicaGrouping(num_replicas=4, stride=2, group_size=2, num_groups=2)"
    assert grouping._to_variable_settings("one_per_group").groups(4) == [[0, 2], [1, 3]]
    with pytest.raises(TypeError):
        _ = grouping == 2
