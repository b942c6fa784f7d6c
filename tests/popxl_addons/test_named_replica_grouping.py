import pytest

import popxl
from popxl_addons import named_replica_grouping as groupings


@pytest.fixture
def ir(monkeypatch):
    monkeypatch.delenv("POPLAR_TARGET_OPTIONS", raising=False)
    ir = popxl.Ir(128)
    with ir.main_graph:
        yield ir


def test_building_and_filling(ir):
    pairs, everyone = ir.replica_grouping(group_size=2), ir.replica_grouping()
    assert groupings.NamedReplicaGrouping.build_groups(["a.w", "b"], pairs).values_flat() == [pairs, pairs]
    assert groupings.fill_none_group(None, everyone) is everyone
    assert groupings.fill_none_group(pairs, everyone) is pairs


def test_groups_are_cut_at_link_domains(ir, monkeypatch):
    wide, narrow = ir.replica_grouping(stride=4), ir.replica_grouping(stride=4, group_size=16)
    assert groupings.get_ild_size_from_popdist() == 64
    assert groupings.is_cross_ild(wide) and not groupings.is_cross_ild(narrow)
    assert groupings.get_ild_replica_grouping(wide) == groupings.get_ild_replica_grouping(narrow) == narrow
    assert groupings.get_ild_replica_grouping() == ir.replica_grouping(group_size=64)

    monkeypatch.setenv("POPLAR_TARGET_OPTIONS", '{"ipuLinkDomainSize": "2"}')
    assert groupings.get_ild_size_from_popdist() == 2
    with pytest.raises(ValueError, match="stride"):
        groupings.get_ild_replica_grouping(wide)


def test_groups_within_instances():
    ir = popxl.Ir(4)
    options = ir._pb_ir.getSessionOptions()
    options.enableDistributedReplicatedGraphs, options.globalReplicationFactor = True, 8
    strided, blocks = ir.replica_grouping(stride=2), ir.replica_grouping(group_size=4)
    assert groupings.is_cross_instance(strided) and not groupings.is_cross_instance(blocks)
    assert groupings.get_instance_replica_grouping(strided) == strided
    with pytest.raises(ValueError, match="repeat"):
        groupings.get_instance_replica_grouping(blocks)
    uneven = ir.replica_grouping_from_assignments([0, 0, 1, 1, 0, 0, 1, 1])
    assert groupings.get_instance_replica_grouping(uneven) == ir.replica_grouping(group_size=2)
