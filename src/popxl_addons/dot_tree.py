"""Trees whose leaves are named by dotted paths."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any, Generic, Self, TypeAlias, TypeVar

from popxl_addons.utils import OrderedDict

__all__ = ["DotTree", "sanitise", "to_mapping"]

_V = TypeVar("_V")
_W = TypeVar("_W")
Key: TypeAlias = str | int


class DotTree(Generic[_V]):
    """An insertion-ordered tree. `tree.a.b`, `tree["a.b"]` and `tree.get("a").b` are the same entry.

    Each segment of a key is an identifier or a number. A leaf's "flat name" is its whole dotted
    path. Subtrees are held by reference. A tree is always true, and equals only itself.
    """

    def __init__(self, /, **kwargs: Any) -> None:
        self._map: dict[str, Any] = {}
        for key, value in kwargs.items():
            self.insert(key, value)

    @classmethod
    def from_dict(cls, d: Mapping[Any, Any]) -> Self:
        """A tree with each value, leaf or subtree, at the dotted path of its key."""
        return cls.pack(d.keys(), d.values())

    @classmethod
    def pack(cls, keys: Iterable[Key], values: Iterable[Any]) -> Self:
        """`from_dict` of keys and values that are given apart: the inverse of `unpack`."""
        tree = cls()
        # Subtrees that the caller gave are copied before anything is added to them.
        made_here: set[int] = set()
        for key, value in zip(keys, values, strict=False):
            *parents, last = _segments(key)
            node: DotTree[_V] = tree
            for segment in parents:
                child = node._map.get(segment, cls())
                if not isinstance(child, DotTree):
                    raise ValueError(f"{key!r} cannot be added, because {segment!r} on its path is a leaf.")
                if id(child) not in made_here:
                    child = node._map[segment] = child._shallow_copy()
                    made_here.add(id(child))
                node = child
            if last in node._map:
                raise ValueError(f"{key!r} already exists in the tree.")
            node._map[last] = value
        return tree

    def get(self, key: Key) -> Any:
        """The leaf or subtree at `key`. A negative number counts back from the highest numeric key."""
        parent, last = self._locate(key)
        return parent._map[last]

    def __getitem__(self, key: Key) -> Any:
        return self.get(key)

    def __getattr__(self, key: str) -> Any:
        # Copying and unpickling look attributes up before there is a `_map`.
        entries = vars(self).get("_map", {})
        if key not in entries:
            raise AttributeError(f"This {type(self).__name__} has no {key!r}. Its keys are {list(entries)}.")
        return entries[key]

    def __contains__(self, key: Key) -> bool:
        try:
            self._locate(key)
        except KeyError:
            return False
        return True

    def insert(self, key: Key, value: Any, overwrite: bool = False) -> None:
        """Put `value` at `key`, whose first segment must be new unless `overwrite` is set.

        With `overwrite`, subtrees on the path are replaced by copies that keep their other entries.
        """
        *parents, last = segments = _segments(key)
        if not overwrite:
            self._check_is_new(segments[0])
        node = self
        for segment in parents:
            old = node._map.get(segment)
            node._map[segment] = old._shallow_copy() if isinstance(old, DotTree) else type(self)()
            node = node._map[segment]
        node._map[last] = value

    def update(self, values: DotTree[_V], overwrite: bool = False) -> None:
        """Insert a copy of each top-level entry of `values`."""
        if not overwrite:
            for key in values._map:
                self._check_is_new(key)
        self._map.update(values.copy()._map)

    def pop(self, key: Key) -> Any:
        """Remove and return the leaf or subtree at `key`. Its parent stays, even if empty."""
        parent, last = self._locate(key)
        return parent._map.pop(last)

    def copy(self) -> Self:
        """A tree that shares only its leaves with this one."""
        return self.map(lambda leaf: leaf)

    def map(self, fn: Callable[[_V], Any]) -> Self:
        """A tree of the same structure, with `fn` applied to each leaf."""
        tree = type(self)()
        tree._map = {k: v.map(fn) if isinstance(v, DotTree) else fn(v) for k, v in self._map.items()}
        return tree

    def filter_keys(self, keys: Iterable[Key]) -> Self:
        """A tree with only these leaves and subtrees, in this order."""
        keys = list(keys)
        return self.pack(keys, map(self.get, keys))

    def keys(self) -> list[str]:
        """The top-level keys."""
        return list(self._map)

    def values(self) -> list[Any]:
        """The top-level leaves and subtrees."""
        return list(self._map.values())

    def len(self) -> int:
        """The number of top-level entries."""
        return len(self._map)

    def keys_flat(self) -> list[str]:
        """The flat names, depth first."""
        return [name for name, _ in self._leaves()]

    def values_flat(self) -> list[_V]:
        """The leaves, depth first."""
        return [leaf for _, leaf in self._leaves()]

    def len_flat(self) -> int:
        """The number of leaves."""
        return len(self.keys_flat())

    def to_dict(self) -> OrderedDict[str, _V]:
        """The leaves by flat name, depth first."""
        return OrderedDict(self._leaves())

    def unpack(self) -> tuple[list[str], list[_V]]:
        """The flat names and the leaves, both sorted by flat name."""
        leaves = self.to_dict()
        names = sorted(leaves)
        return names, [leaves[name] for name in names]

    def to_mapping(self, values: DotTree[_W]) -> dict[_V, _W]:
        """Each leaf of this tree, with the leaf of `values` that has the same flat name if there is one."""
        others = values.to_dict()
        return {leaf: others[name] for name, leaf in self._leaves() if name in others}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.to_dict()})"

    def _leaves(self, prefix: str = "") -> Iterator[tuple[str, _V]]:
        for key, value in self._map.items():
            if isinstance(value, DotTree):
                yield from value._leaves(f"{prefix}{key}.")
            else:
                yield prefix + key, value

    def _locate(self, key: Key) -> tuple[DotTree[_V], str]:
        """The subtree that directly holds `key`, and the key within it."""
        path = str(key)
        if isinstance(key, Integral) and int(key) < 0:
            highest = max((int(name) for name in self._map if name.isdecimal()), default=-1)
            path = str(highest + 1 + int(key))
        parent = node = self
        for segment in path.split("."):
            if not isinstance(node, DotTree) or segment not in node._map:
                raise KeyError(f"This {type(self).__name__} has no {key!r}. Its keys are {self.keys()}.")
            parent, node = node, node._map[segment]
        return parent, segment

    def _check_is_new(self, key: str) -> None:
        if key in self._map:
            raise ValueError(f"{key!r} already exists in the tree. Use another name, or overwrite=True.")

    def _shallow_copy(self) -> Self:
        tree = type(self)()
        tree._map = dict(self._map)
        return tree

    def _clear(self) -> None:
        """Remove every leaf, and keep the emptied subtrees."""
        for key, value in list(self._map.items()):
            if isinstance(value, DotTree):
                value._clear()
            else:
                del self._map[key]


def to_mapping(key: DotTree[_V], value: DotTree[_W]) -> dict[_V, _W]:
    """The leaves of `key`, each with the leaf of `value` that has the same flat name."""
    return key.to_mapping(value)


def sanitise(name: str) -> str:
    """`name` as one segment of a key: underscores replace non-word characters, and precede a first digit."""
    return re.sub(r"\W|^(?=\d)", "_", name)


def _segments(key: Key) -> list[str]:
    segments = str(key).split(".")
    if not isinstance(key, str | Integral) or not all(s.isidentifier() or s.isdecimal() for s in segments):
        raise ValueError(
            f"{key!r} is not a valid key: each dotted part must be an identifier or a non-negative integer."
        )
    return segments
