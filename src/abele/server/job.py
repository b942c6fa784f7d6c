"""What a request asks the model for, and how the answer is laid out."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Protocol

from abele.generation.results import Generation, Piece, PromptScores
from abele.generation.settings import Settings

Json = dict[str, Any]
# JSON has no infinity. This is what OpenAI gives for a token that cannot come.
_LEAST_LOGPROB = -9999.0


class Choice(Protocol):
    """Lays out one reply. A choice is used either for a stream or for the whole."""

    def chunks(self, event: PromptScores | Piece | Generation) -> list[Json]:
        """What a stream sends for the next event."""

    def whole(self, generation: Generation) -> Json: ...


@dataclass(frozen=True)
class Job:
    """`copies` replies to each of the `prompts`, in whose text the special tokens `shown` are kept.

    `new_choice` is given the index of a prompt. `objects` are the protocol's names for a whole answer and
    for a chunk.
    """

    prompts: list[list[int]]
    copies: int
    settings: Settings
    new_choice: Callable[[int], Choice]
    id_prefix: str
    objects: tuple[str, str]
    shown: Collection[int] = ()

    def usage(self, generations: list[Generation]) -> Json:
        """A prompt counts once, however many replies it has."""
        prompt, generated = sum(map(len, self.prompts)), sum(each.tokens for each in generations)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {
                "cached_tokens": sum(each.cached_tokens for each in generations[:: self.copies])
            },
        }


def finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _LEAST_LOGPROB)


def token_text(spelled: bytes) -> str:
    """A token as the protocol shows it, which tells apart those that are parts of characters."""
    try:
        return spelled.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)
