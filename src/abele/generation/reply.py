"""From a reply's tokens to its text, as far as a stop string."""

from collections.abc import Sequence

from abele.text.detokenizer import Detokenizer


class ReplyText:
    """Holds back whatever may be the start of one of `stops`."""

    def __init__(self, detokenizer: Detokenizer, stops: Sequence[str]) -> None:
        self._detokenizer, self._stops = detokenizer, stops
        self._sure: list[str] = []
        self._taken = 0
        self._held = ""
        self.has_stopped = False

    def push(self, token: int) -> None:
        self._add(self._detokenizer.push(token))

    def finish(self) -> str:
        """The whole text."""
        if not self.has_stopped:
            self._add(self._detokenizer.finish())
            self._sure.append(self._held)
        return "".join(self._sure)

    def take(self) -> str:
        """The text that has become sure since the last call."""
        fresh, self._taken = self._sure[self._taken :], len(self._sure)
        return "".join(fresh)

    def _add(self, piece: str) -> None:
        text = self._held + piece
        # The one that ends first counts, however the text was cut into tokens.
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            self.has_stopped, self._held = True, ""
            self._sure.append(text[: min(found)[1]])
            return
        starts = range(len(text)) if self._stops else ()
        end = next((i for i in starts if any(stop.startswith(text[i:]) for stop in self._stops)), len(text))
        self._sure.append(text[:end])
        self._held = text[end:]
