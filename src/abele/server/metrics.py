"""Counts and times, in Prometheus's text format."""

import bisect
import itertools
from collections import Counter
from collections.abc import Mapping

from abele.generation.results import Generation, Load

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_TOKENS = {
    "prompt": "Tokens of prompts, for each reply.",
    "cached": "Those of them that the prefix cache held.",
    "generated": "Tokens of replies.",
    "speculated": "Those of them that were guessed right.",
}


class Histogram:
    def __init__(self) -> None:
        self._counts, self._sum = [0] * (len(_SECONDS) + 1), 0.0

    def add(self, seconds: float) -> None:
        self._counts[bisect.bisect_left(_SECONDS, seconds)] += 1
        self._sum += seconds

    def samples(self) -> dict[str, float]:
        bounds = zip((*_SECONDS, "+Inf"), itertools.accumulate(self._counts), strict=True)
        buckets: dict[str, float] = {f'_bucket{{le="{bound}"}}': count for bound, count in bounds}
        return buckets | {"_sum": self._sum, "_count": sum(self._counts)}


class Metrics:
    """No label comes from a request, so they take constant memory and tell nothing of a prompt."""

    def __init__(self) -> None:
        self.statuses, self._endings, self._tokens = Counter[int](), Counter[str](), Counter[str]()
        self.first_token, self.duration = Histogram(), Histogram()

    def count(self, last: Generation | BaseException) -> None:
        """Add a reply that has ended."""
        if isinstance(last, Generation):
            self._tokens.update(
                prompt=last.prompt_tokens,
                cached=last.cached_tokens,
                generated=last.tokens,
                speculated=last.speculated_tokens,
            )
        self._endings[last.finish_reason if isinstance(last, Generation) else "error"] += 1

    def text(self, load: Load) -> str:
        statuses = {f'{{status="{status}"}}': count for status, count in sorted(self.statuses.items())}
        endings = {f'{{reason="{reason}"}}': count for reason, count in sorted(self._endings.items())}
        families = [
            _family("requests_total", "counter", "Requests for completions, by HTTP status.", statuses),
            _family("replies_total", "counter", "Replies, by how they ended.", endings),
            *(
                _family(f"{kind}_tokens_total", "counter", meaning, {"": self._tokens[kind]})
                for kind, meaning in _TOKENS.items()
            ),
            _family("requests_running", "gauge", "Replies in the batch.", {"": load.running}),
            _family("requests_waiting", "gauge", "Replies that wait for a place in it.", {"": load.waiting}),
            _family(
                "kv_cache_tokens", "gauge", "Tokens that the running replies hold.", {"": load.kv_tokens}
            ),
            _family(
                "kv_cache_capacity_tokens", "gauge", "Tokens that the cache can hold.", {"": load.kv_capacity}
            ),
            _family("first_token_seconds", "histogram", "Time to a first token.", self.first_token.samples()),
            _family("reply_seconds", "histogram", "Time to a reply's end.", self.duration.samples()),
        ]
        return "".join(families)


def _family(name: str, kind: str, meaning: str, samples: Mapping[str, float]) -> str:
    lines = "".join(f"abele_{name}{suffix} {value}\n" for suffix, value in samples.items())
    return f"# HELP abele_{name} {meaning}\n# TYPE abele_{name} {kind}\n{lines}"
