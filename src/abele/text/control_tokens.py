"""Keeping what a message says from becoming control tokens, such as the one that starts a system turn.

Before a template runs, a mark is put inside each place where a message spells a control token. The mark is
a long random number, so it survives `trim`, `tojson` and changes of case, and no message holds it. Once the
template has run, the marks are taken out, and their places are tokenised like the text around them.
"""

import bisect
import functools
import itertools
import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer

from abele.errors import AbeleError

# Only its first digit is a 9, so digits beside it cannot be taken for a part of it.
_MARK = "9" + "".join(secrets.choice("012345678") for _ in range(30))
_CLOSING_TAG = re.compile(r"</(\w\w+)>")


def unmarked(text: str) -> str:
    return text.replace(_MARK, "")


class ControlTokens:
    """The special tokens of `backend`, and the other added tokens that the `templates` spell, except words.

    `listed` takes the place of the second kind, where a tokenizer's settings list them.
    """

    def __init__(self, backend: Tokenizer, templates: str, listed: Collection[str] | None) -> None:
        self._backend, self._added = backend, backend.get_added_tokens_decoder()
        spelled = templates if listed is None else listed
        self.texts: dict[int, str] = {
            token: added.content
            for token, added in self._added.items()
            if added.content.strip()
            and (added.special or (added.content in spelled and not added.content.strip().isalnum()))
        }
        texts = {text.strip() for text in self.texts.values()}
        # A reply holds the pairs of tags that the model itself writes, such as those around its reasoning.
        plain = texts - {added.content for added in self._added.values() if added.special}
        names = ["think", *(tag[1] for tag in map(_CLOSING_TAG.fullmatch, plain) if tag)]
        written = {tag for name in names for tag in (f"<{name}>", f"</{name}>")}
        self._anywhere, self._in_replies = _first_characters(texts), _first_characters(texts - written)
        self._starts = {text[:cut] for text in texts for cut in range(1, len(text))}
        self._ends = {text[cut:] for text in texts for cut in range(1, len(text))}
        self._longest = max(map(len, texts), default=0)

    def marked(self, value: Any) -> Any:
        """`value`, with the control tokens in all its strings marked."""
        if isinstance(value, str):
            return self._anywhere.sub(rf"\g<0>{_MARK}", value)
        if isinstance(value, Mapping):
            return {self.marked(key): self.marked(item) for key, item in value.items()}
        return [self.marked(item) for item in value] if isinstance(value, list | tuple) else value

    def marked_message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        role, content = message["role"], message["content"]
        pattern = self._in_replies if role == "assistant" else self._anywhere
        content = self._with_marked_edges(pattern.sub(rf"\g<0>{_MARK}", content))
        # Templates compare roles, and in some vocabularies a role is a token.
        return self.marked(message) | {"content": content} | ({"role": role} if role.isalpha() else {})

    def _with_marked_edges(self, text: str) -> str:
        """Marks the parts of a control token that the text beside a message could complete."""
        start, end = len(text) - len(text.lstrip()), len(text.rstrip())
        lengths = range(1, min(self._longest, end - start + 1))
        if any(text[end - length : end] in self._starts for length in lengths):
            text = text[:end] + _MARK + text[end:]
        if any(text[start : start + length] in self._ends for length in lengths):
            text = text[: start + 1] + _MARK + text[start + 1 :]
        return text

    def encode(self, marked: str) -> list[int]:
        """The tokens of a template's result, in which nothing that is marked is a control token."""
        pieces = marked.split(_MARK)
        text, marks = "".join(pieces), list(itertools.accumulate(map(len, pieces[:-1])))
        encoding: Any = self._backend.encode(text, add_special_tokens=False)
        tokens = encoding.ids
        found = [
            (token, *encoding.token_to_chars(n)) for n, token in enumerate(tokens) if token in self.texts
        ]
        # A token that the text does not spell was matched after normalising, as full-width brackets may be.
        genuine = [
            (token, start, end)
            for token, start, end in found
            if bisect.bisect(marks, start) == bisect.bisect(marks, end)
            and self.texts[token].strip() in text[start:end]
        ]
        return tokens if len(genuine) == len(found) else self._encode_only(genuine, text)

    def _encode_only(self, genuine: Iterable[tuple[int, int, int]], text: str) -> list[int]:
        """The tokens of `text`, with no control tokens but the `genuine` ones, each with its span."""
        pieces, done = [], 0
        for token, start, _ in genuine:
            spelled = self.texts[token].strip()
            start = text.index(spelled, max(start, done))
            pieces += [text[done:start], _alias(token)]
            done = start + len(spelled)
        text = "".join(pieces) + text[done:]
        backend, originals = self._with_aliases
        encoding, tokens = backend.encode(text, add_special_tokens=False), []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in originals or token not in self.texts or self.texts[token] not in text[start:end]:
                tokens.append(originals.get(token, token))
            else:
                tokens += self._spelled_out(token)
        return tokens

    def _spelled_out(self, token: int) -> list[int]:
        """For vocabularies in which plain text, too, reaches a control token."""
        model = self._backend.model
        tokens = [piece.id for character in self.texts[token] for piece in model.tokenize(character)]
        if token in tokens:
            raise AbeleError(f"A message holds {self.texts[token]}, which this model cannot read as text.")
        return tokens

    @functools.cached_property
    def _with_aliases(self) -> tuple[Tokenizer, dict[Any, int]]:
        """A tokenizer that knows the control tokens only by aliases, and the true ids of its added tokens."""
        backend = Tokenizer(self._backend.model)
        backend.normalizer, backend.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        copies = {}
        for token, added in self._added.items():
            text = added.content
            copies[token] = AddedToken(
                text.replace(text.strip(), _alias(token)) if token in self.texts else text,
                **{flag: getattr(added, flag) for flag in ("single_word", "lstrip", "rstrip", "normalized")},
            )
        backend.add_tokens(list(copies.values()))
        return backend, {backend.token_to_id(copy.content): token for token, copy in copies.items()}


def _alias(token: int) -> str:
    return f"<{_MARK}:{token}>"


def _first_characters(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of each of `texts`, so that those which overlap are all found."""
    groups = itertools.groupby(sorted(texts), key=lambda text: text[0])
    choices = [
        f"{re.escape(first)}(?={'|'.join(re.escape(text[1:]) for text in group)})" for first, group in groups
    ]
    return re.compile("|".join(choices) or "(?!)")
