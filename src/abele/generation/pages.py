"""Which pages of the KV cache belong to which sequence, and the prefix cache.

Pages form a tree: a page's keys and values follow from its own tokens and those of the pages above it.
Sequences that start alike share their full pages. A page that no sequence holds stays in the tree, idle,
until its memory is wanted.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

PAGE_SIZE = 64


@dataclass(eq=False)
class _Page:
    index: int
    parent: "_Page | None" = None
    tokens: list[int] = field(default_factory=list)
    children: list["_Page"] = field(default_factory=list)
    holders: int = 0


@dataclass(eq=False)
class Slot:
    """A sequence's place in the cache: `length` tokens, in `pages`. Only those of one `kind` share any."""

    kind: Hashable
    pages: list[_Page]
    length: int

    @property
    def page_indices(self) -> list[int]:
        return [page.index for page in self.pages]


def pages_for(tokens: int, page_size: int = PAGE_SIZE) -> int:
    return -(-tokens // page_size)


def shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    """How many tokens the two start with in common."""
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


class Pages:
    """Hands out `count` pages, and keeps up to `most_idle` for their tokens. `copy` is `(source, target)`."""

    def __init__(
        self, count: int, most_idle: int, copy: Callable[[int, int], None], page_size: int = PAGE_SIZE
    ) -> None:
        self.count, self._most_idle, self._copy, self._size = count, most_idle, copy, page_size
        self._roots: dict[Hashable, _Page] = {}
        # The least recently used is first, and each page is before its parent.
        self._idle: dict[_Page, None] = {}
        # Those that were used before are taken first, since the others have no memory yet.
        self._freed: list[int] = []
        self._untouched = 0

    @property
    def available(self) -> int:
        """How many pages no sequence holds."""
        return self.count - self._untouched + len(self._freed) + len(self._idle)

    def open(self, kind: Hashable, tokens: Sequence[int], length: int, spare: int = 0) -> Slot | None:
        """A slot with room for `length` tokens, which holds as much of the start of `tokens` as is cached.

        None if that would leave fewer than `spare` pages.
        """
        whole, partial, matched = self._longest_match(kind, tokens)
        wanted = pages_for(length, self._size) - len(whole)
        if wanted + sum(page in self._idle for page in whole) + spare > self.available:
            return None
        slot = Slot(kind, whole, len(whole) * self._size)
        if partial and partial in self._idle and matched == len(partial.tokens):
            # Its tokens are all wanted, so nothing is lost by writing on.
            slot.pages.append(partial)
            slot.length, partial = slot.length + matched, None
        for page in slot.pages:
            page.holders += 1
            self._idle.pop(page, None)
        self.reserve(slot, length)
        if partial:
            self._copy(partial.index, slot.pages[slot.length // self._size].index)
            self.append(slot, partial.tokens[:matched])
        return slot

    def cached_length(self, kind: Hashable, tokens: Sequence[int]) -> int:
        """How much of the start of `tokens` is cached."""
        whole, _, matched = self._longest_match(kind, tokens)
        return len(whole) * self._size + matched

    def reserve(self, slot: Slot, length: int) -> bool:
        """Give `slot` room for `length` tokens in all, if there is that much."""
        wanted = pages_for(length, self._size) - len(slot.pages)
        if wanted > self.available:
            return False
        for _ in range(wanted):
            parent = slot.pages[-1] if slot.pages else self._root(slot.kind)
            page = _Page(self._take(), parent, holders=1)
            parent.children.append(page)
            slot.pages.append(page)
        return True

    def append(self, slot: Slot, tokens: Sequence[int]) -> None:
        """Record that the keys and values of `tokens` have been written."""
        for token in tokens:
            slot.pages[slot.length // self._size].tokens.append(token)
            slot.length += 1

    def truncate(self, slot: Slot, length: int) -> None:
        """Take back tokens that were appended since any other slot was opened."""
        while slot.length > length:
            slot.length -= 1
            slot.pages[slot.length // self._size].tokens.pop()

    def close(self, slot: Slot) -> None:
        """Give up the pages of `slot`, which stay cached."""
        while slot.pages:
            page = slot.pages.pop()
            page.holders -= 1
            if not page.holders:
                self._idle[page] = None
                if self._adds_nothing(page):
                    self._free(page)
        while len(self._idle) > self._most_idle:
            self._free(next(iter(self._idle)))

    def _root(self, kind: Hashable) -> _Page:
        return self._roots.setdefault(kind, _Page(-1))

    def _longest_match(self, kind: Hashable, tokens: Sequence[int]) -> tuple[list[_Page], _Page | None, int]:
        """The full pages that `tokens` starts with, and a page that has so many of its next tokens."""
        # Sequences that were read at the same time may have left equal pages with different children.
        parents, start = [self._root(kind)], 0
        while True:
            wanted = list(tokens[start : start + self._size])
            children = [child for parent in parents for child in parent.children]
            equal = [child for child in children if len(wanted) == self._size and child.tokens == wanted]
            if not equal:
                break
            parents, start = equal, start + self._size
        partial = max(children, key=lambda child: shared_length(child.tokens, wanted), default=None)
        matched = shared_length(partial.tokens, wanted) if partial else 0
        whole, page = [], partial.parent if partial else parents[0]
        while page and page.parent:
            whole.append(page)
            page = page.parent
        return whole[::-1], partial if matched else None, matched

    def _adds_nothing(self, page: _Page) -> bool:
        assert page.parent
        others = (other for other in page.parent.children if other is not page)
        is_repeated = any(other.tokens[: len(page.tokens)] == page.tokens for other in others)
        return not page.children and (is_repeated or not page.tokens)

    def _free(self, page: _Page) -> None:
        assert page.parent
        del self._idle[page]
        page.parent.children.remove(page)
        self._freed.append(page.index)

    def _take(self) -> int:
        if not self._freed and self._untouched < self.count:
            self._untouched += 1
            return self._untouched - 1
        if not self._freed:
            self._free(next(iter(self._idle)))
        return self._freed.pop()
