"""`/v1/completions`: continuing a text."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from abele.generation.results import Generation, Piece, PromptScores, Token
from abele.server.job import Job, Json, finite, token_text
from abele.server.parameters import Parameters, take_settings
from abele.text.detokenizer import Detokenizer
from abele.text.tokenizer import Tokenizer

_USUAL_TOKENS = 16


def completion_job(given: Parameters, tokenizer: Tokenizer, context: int, most_replies: int) -> Job:
    prompts = _listed(given)
    copies = given.take("n", int, 1, most_replies, default=1)
    if len(prompts) * copies > most_replies:
        given.refuse("prompt", f"asks for {len(prompts) * copies} replies, and the limit is {most_replies}")
    given.allow_only("best_of", copies, 1)
    given.allow_only("suffix", "")
    echoes, top = given.take("echo", bool, default=False), given.take("logprobs", int, 0, 20)
    most_tokens = given.take("max_tokens", int, 0, default=_USUAL_TOKENS)
    settings = take_settings(
        given, max_tokens=most_tokens, logprobs=top, prompt_logprobs=top if echoes else None
    )
    given.finish()
    tokens = [tokenizer.encode(each, True, context) if isinstance(each, str) else each for each in prompts]

    def new_choice(index: int) -> _Choice:
        return _Choice(tokenizer, prompts[index], tokens[index], echoes, top is not None)

    return Job(tokens, copies, settings, new_choice, "cmpl", ("text_completion", "text_completion"))


def _listed(given: Parameters) -> list[Any]:
    def is_tokens(value: Any) -> bool:
        return isinstance(value, list) and all(type(token) is int for token in value)

    prompt = given.need("prompt", (str, list))
    prompts = [prompt] if isinstance(prompt, str) or is_tokens(prompt) else prompt
    if not all(isinstance(each, str) or is_tokens(each) for each in prompts):
        given.refuse("prompt", "must be a string, a list of token ids, or a list of either")
    return prompts


class _Choice:
    """An offset counts the characters before a token, from the start of the prompt."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: str | list[int], tokens: list[int], echoes: bool, scores: bool
    ) -> None:
        self._tokenizer, self._scores = tokenizer, scores
        self._prompt = prompt if isinstance(prompt, str) else tokenizer.decode(tokens)
        self._unsent = self._prompt if echoes else ""
        special = tokenizer.special_tokens.intersection(tokens)
        self._spelled = [token for token in special if self._text_of(token) in self._prompt]
        self._reply, self._offset = tokenizer.stream(tokens), len(self._prompt)

    def chunks(self, event: PromptScores | Piece | Generation) -> list[Json]:
        if isinstance(event, PromptScores):
            return [self._laid_out("", prompt=event.tokens)]
        if isinstance(event, Piece):
            return [self._laid_out(event.text, reply=event.tokens)] if event.text or self._scores else []
        return [self._laid_out("", reply=_ending(event), reason=event.finish_reason)]

    def whole(self, generation: Generation) -> Json:
        scored = generation.prompt_logprobs or (), (*(generation.logprobs or ()), *_ending(generation))
        return self._laid_out(generation.text, *scored, generation.finish_reason)

    def _laid_out(
        self, text: str, prompt: Sequence[Token] = (), reply: Sequence[Token] = (), reason: str | None = None
    ) -> Json:
        text, self._unsent, logprobs = self._unsent + text, "", None
        if self._scores:
            *in_prompt, _ = _offsets(prompt, self._tokenizer.stream(shown=self._spelled), 0)
            *in_reply, self._offset = _offsets(reply, self._reply, self._offset)
            tokens = [*prompt, *reply]
            logprobs = {
                "tokens": [self._text_of(token.id) for token in tokens],
                "token_logprobs": [finite(token.logprob) for token in tokens],
                "top_logprobs": [None if token.logprob is None else self._top(token) for token in tokens],
                "text_offset": in_prompt + in_reply,
            }
        return {"text": text, "logprobs": logprobs, "finish_reason": reason}

    def _top(self, token: Token) -> Json:
        """The likeliest tokens and the one that came. Of two that are spelled alike, the likelier stands."""
        top: Json = {}
        for other, logprob in (*token.top, (token.id, token.logprob)):
            top.setdefault(self._text_of(other), finite(logprob))
        return top

    def _text_of(self, token: int) -> str:
        return token_text(self._tokenizer.token_bytes(token))


def _ending(generation: Generation) -> list[Token]:
    """Evaluation tools count on a log-probability for each token that was generated, the end token too."""
    return [generation.end_token] if generation.end_token else []


def _offsets(tokens: Iterable[Token], text: Detokenizer, start: int) -> list[int]:
    """Where each token starts, and where the last one ends."""
    return list(itertools.accumulate((len(text.push(token.id)) for token in tokens), initial=start))
