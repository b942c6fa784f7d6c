import copy
import pickle

import numpy as np
import pytest

import popxl
from popxl_addons import NamedTensors
from popxl_addons.dot_tree import DotTree, sanitise, to_mapping
from popxl_addons.named_tensors import NamedTensorData, print_named_tensors
from tests.harness import evaluate


@pytest.fixture
def tree():
    return DotTree.from_dict({"z": 1, "block.10.w": 2, "block.2.w": 3, "block.2.b": 4})


def flat(tree):
    return list(tree.to_dict().items())


def test_every_way_of_reading_reaches_the_same_leaf(tree):
    assert tree.block[2].w == tree["block.2.w"] == tree.get("block")["2"].w == getattr(tree.block, "2").w == 3
    assert tree.block[np.int64(2)].w == 3
    assert "block.2.w" in tree and 10 in tree.block


@pytest.mark.parametrize("key", ["missing", "block.3", "z.deeper", 0, -1, ""])
def test_a_missing_key(tree, key):
    assert key not in tree
    for read in (tree.get, tree.pop, tree.__getitem__):
        with pytest.raises(KeyError):
            read(key)


def test_attributes_are_not_keys(tree):
    with pytest.raises(AttributeError, match="missing"):
        _ = tree.missing
    tree.note = 5
    assert "note" not in tree


def test_negative_keys_count_back_from_the_highest_number():
    tree = DotTree.from_dict({0: "a", 5: "c", 2: "b", "name": "d"})
    assert (tree[-1], tree[-4], tree[-6]) == ("c", "b", "a")
    assert -2 not in tree and -7 not in tree
    assert list(tree._map) == ["0", "5", "2", "name"]


@pytest.mark.parametrize("key", [".a", "a.", "a..b", "a-b", "1a", "a/b", "", -1, 1.5, None])
def test_an_invalid_key_changes_nothing(tree, key):
    before = flat(tree), tree.keys()
    with pytest.raises(ValueError, match="not a valid key"):
        tree.insert(key, 0, overwrite=True)
    assert (flat(tree), tree.keys()) == before


def test_an_empty_tree_is_true_and_equal_only_to_itself():
    assert DotTree[int]() and DotTree() != DotTree()
    assert DotTree().unpack() == ([], [])


def test_subtrees_are_held_by_reference():
    shared = DotTree()
    first, second = DotTree(child=shared), DotTree()
    second.insert("a.b", shared)
    shared.insert("w", 1)
    assert first.child.w == second.a.b.w == 1


def test_insert_refuses_a_first_segment_that_exists(tree):
    with pytest.raises(ValueError, match="'block' already exists"):
        tree.insert("block.new", 0)


def test_overwriting_merges_into_copies(tree):
    old = tree.block
    tree.insert("block.2", 7, overwrite=True)
    tree.insert("z.inner", 8, overwrite=True)
    assert flat(tree) == [("z.inner", 8), ("block.10.w", 2), ("block.2", 7)]
    assert old[2].w == 3


def test_update_is_all_or_nothing_and_copies(tree):
    other = DotTree.from_dict({"new.w": 5, "block.b": 6})
    with pytest.raises(ValueError):
        tree.update(other)
    assert "new" not in tree
    assert tree.update(other, overwrite=True) is None
    other.new.insert("later", 0)
    assert flat(tree) == [("z", 1), ("block.b", 6), ("new.w", 5)]


def test_pop_and_clear_keep_emptied_subtrees(tree):
    assert tree.pop("block.10.w") == 2
    assert tree.block.keys() == tree.copy().block.keys() == ["10", "2"]
    assert "block.10" not in tree.to_dict()
    tree._clear()
    assert (tree.keys(), tree.block.keys(), tree.len_flat()) == (["block"], ["10", "2"], 0)


def test_listing_orders(tree):
    assert (tree.keys(), tree.values(), tree.len()) == (["z", "block"], [1, tree.block], 2)
    assert tree.keys_flat() == ["z", "block.10.w", "block.2.w", "block.2.b"]
    assert (tree.values_flat(), tree.len_flat()) == ([1, 2, 3, 4], 4)
    assert tree.unpack() == (["block.10.w", "block.2.b", "block.2.w", "z"], [2, 4, 3, 1])


def test_filter_keys(tree):
    assert flat(tree.filter_keys(["block.2", "z"])) == [("block.2.w", 3), ("block.2.b", 4), ("z", 1)]
    with pytest.raises(ValueError):
        tree.filter_keys(["z", "z"])


@pytest.mark.parametrize("keys", [("a", "a.b"), ("a.b", "a"), (1, "1")])
def test_clashing_paths(keys):
    with pytest.raises(ValueError):
        DotTree.pack(keys, [0, 1])


def test_packing_leaves_a_given_subtree_alone_and_stops_at_the_shorter_argument():
    given = DotTree(w=1)
    assert flat(DotTree.pack(["a", "a.b", "c"], [given, 2])) == [("a.w", 1), ("a.b", 2)]
    assert given.keys() == ["w"]


def test_keys_may_be_named_like_methods():
    tree = DotTree.from_dict({"map.w": 1, "map.keys.b": 2})
    assert tree["map.keys.b"] == 2 and callable(tree.map)


def test_derived_trees_keep_their_class():
    data = NamedTensorData.from_dict({"a.w": 1})
    derived = [data.a, data.copy(), data.map(str), data.filter_keys(["a.w"]), data.copy().a]
    assert {type(tree) for tree in derived} == {NamedTensorData}
    assert repr(data.map(lambda leaf: leaf + 1)) == "NamedTensorData({\na.w: 2,\n})"


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda tree: pickle.loads(pickle.dumps(tree))])
def test_deep_copies(tree, clone):
    assert flat(clone(tree)) == flat(tree)


def test_to_mapping_pairs_the_common_names(tree):
    assert to_mapping(tree, DotTree.from_dict({"block.2.w": "w", "other": "x", "z": "z"})) == {1: "z", 3: "w"}


def test_sanitise():
    assert [sanitise(name) for name in ("fc/w.0", "1st", "ok")] == ["fc_w_0", "_1st", "ok"]


def test_named_tensors_are_sorted_by_tensor_name():
    with popxl.Ir().main_graph:
        z, a = popxl.variable(0, name="z"), popxl.variable(0, name="a")
    tensors = NamedTensors.from_dict({"first.w": z, "second": a})
    assert tensors.tensors == (a, z)
    assert type(tensors.named_tensors) is dict
    assert tensors.remap({z: a, a: z}).named_tensors == {"first.w": a, "second": z}
    with pytest.raises(KeyError):
        tensors.remap({z: a})


def test_print_named_tensors(capfd):
    result = evaluate(
        lambda x: print_named_tensors(NamedTensors.from_dict({"fc.w": x})).fc.w, np.int32([417])
    )
    printed = "".join(capfd.readouterr())
    assert result == [417] and "fc.w" in printed and "417" in printed
