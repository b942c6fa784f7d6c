"""The page allocator, against a stand-in for the device that records what each place was computed from."""

import random

import pytest

from abele.generation.pages import Pages

SIZE = 4


class Cache:
    def __init__(self, count, most_idle):
        self.memory = [[None] * SIZE for _ in range(count)]
        self.pages = Pages(count, most_idle, self._copy, SIZE)

    def _copy(self, source, target):
        self.memory[target] = self.memory[source].copy()

    def write(self, slot, tokens):
        for position in range(slot.length, len(tokens)):
            self.memory[slot.page_indices[position // SIZE]][position % SIZE] = (
                slot.kind,
                tokens[: position + 1],
            )
        self.pages.append(slot, tokens[slot.length :])

    def holds(self, slot, tokens):
        found = [entry for index in slot.page_indices for entry in self.memory[index]][: slot.length]
        return found == [(slot.kind, tokens[: position + 1]) for position in range(slot.length)]

    def cached(self, tokens):
        slot = self.pages.open("base", tokens, len(tokens))
        length = slot.length
        self.write(slot, tokens)
        self.pages.close(slot)
        return length


@pytest.mark.parametrize("seed", range(8))
def test_a_slot_always_holds_its_own_sequence_and_no_page_is_lost(seed):
    rng, cache, live = random.Random(seed), Cache(14, 3 + 2 * seed), {}
    for _ in range(1500):
        slot = rng.choice(list(live)) if live and rng.random() < 0.7 else None
        more = [rng.random() < 0.15 for _ in range(rng.randint(1, 5 if slot else 14))]
        if slot is None:
            if slot := cache.pages.open(rng.choice("ab"), more, len(more) + 1):
                live[slot] = more
        elif rng.random() < 0.4:
            cache.pages.close(slot)
            del live[slot]
        elif cache.pages.reserve(slot, len(live[slot] + more)):
            cache.write(slot, live[slot] + more)
            live[slot] = live[slot] + more[: rng.randint(0, len(more))]
            cache.pages.truncate(slot, len(live[slot]))
        assert all(cache.holds(slot, tokens) for slot, tokens in live.items())
        assert cache.pages.available == 14 - len({index for slot in live for index in slot.page_indices})


def test_every_shared_token_is_reused_and_the_least_recently_used_go_first():
    cache, first, second = Cache(8, 8), [*range(10)], [*range(6), 20, 21, 22]
    assert [cache.cached(tokens) for tokens in (first, second, [*first, 10], second)] == [0, 6, 10, 9]
    cache.cached([30] * 16)
    assert (cache.pages.cached_length("base", first), cache.pages.cached_length("base", second)) == (8, 9)
