"""From tokens back to text, one token at a time.

A token stands for bytes, and a text is those bytes read as UTF-8. A whole text is made in the same way as
a streamed one, so the pieces always add up to the whole.
"""

import codecs
import json
import re
from collections.abc import Collection, Iterable

import tokenizers

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_UNTIDY = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
# Byte-level vocabularies spell a printable Latin-1 byte as itself, and number the others from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Spelling:
    """The bytes that each token of a vocabulary stands for."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend, self._decoder = backend, backend.decoder
        steps = set() if self._decoder is None else set(_steps(json.loads(self._decoder.__getstate__())))
        self._is_byte_level, self._has_byte_tokens = "ByteLevel" in steps, "ByteFallback" in steps
        self._added = backend.get_added_tokens_decoder()
        self.special = frozenset(token for token, added in self._added.items() if added.special)

    def bytes_of(self, token: int, starts_text: bool = False) -> bytes:
        """Nothing for a row that only pads the embedding. Some decoders drop a space that `starts_text`."""
        if token in self.special:
            return self._added[token].content.encode()
        piece = self._backend.model.id_to_token(token)
        if self._is_byte_level and piece is not None and _BYTE_OF.keys() >= set(piece):
            return bytes(_BYTE_OF[character] for character in piece)
        if token in self._added:
            piece = self._added[token].content
        if piece is None or self._is_byte_level:
            return (piece or "").encode()
        if self._has_byte_tokens and (byte := _BYTE_TOKEN.fullmatch(piece)) and int(byte[1], 16) > 0x7F:
            return bytes.fromhex(byte[1])
        join = " ".join if self._decoder is None else self._decoder.decode
        return (join([piece]) if starts_text else join(["a", piece])[1:]).encode()


def _steps(decoder: dict) -> Iterable[str]:
    yield decoder["type"]
    for inner in decoder.get("decoders", ()):
        yield from _steps(inner)


class Detokenizer:
    """The text that follows a prompt. Bytes that are not UTF-8 become U+FFFD.

    A tokenizer that `tidies` has asked for no space before punctuation or an English contraction.
    """

    def __init__(
        self, spelling: Spelling, prompt: Iterable[int], shown: Collection[int], tidies: bool
    ) -> None:
        self._spelling, self._hidden = spelling, spelling.special.difference(shown)
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        text = [token for token in prompt if token not in self._hidden]
        self._starts_text, self._tidies, self._held = not text, tidies, ""
        # A prompt that is given as tokens may end inside a character, which has at most three bytes there.
        self._characters.decode(b"".join(map(spelling.bytes_of, text[-3:])))

    def push(self, token: int) -> str:
        """The whole characters that `token` completes."""
        if token in self._hidden:
            return ""
        piece = self._spelling.bytes_of(token, self._starts_text)
        self._starts_text = False
        text = self._characters.decode(piece)
        if not self._tidies:
            return text
        self._held += text
        # The next characters can only remove a space among the last three.
        return "" if " " in self._held[-3:] else self._release()

    def finish(self) -> str:
        """What is left once there are no more tokens: U+FFFD if they ended inside a character."""
        return self._release() + self._characters.decode(b"", final=True)

    def _release(self) -> str:
        text, self._held = self._held, ""
        for untidy in _UNTIDY:
            text = text.replace(untidy, untidy.strip())
        return text
