"""What transformers replies, and a way to wait for a request of ours."""

import queue

import torch

import abele
from tests.abele.small_models import make_tokenizer

TOKENIZER = make_tokenizer()


def tokens_of(text):
    return TOKENIZER.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)[
        "input_ids"
    ]


def greedy(reference, prompt, count, **settings):
    """The tokens that follow a user's text, or a list of tokens, without one that ends them."""
    prompt = tokens_of(prompt) if isinstance(prompt, str) else prompt
    with torch.no_grad():
        tokens = reference.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False, **settings)
    return tuple(token for token in tokens[0, len(prompt) :].tolist() if token != 257)


class Submitted:
    def __init__(self, model, tokens, listener=None, adapter=None, **settings):
        self.events, self._last, self._listener = [], queue.SimpleQueue(), listener
        self.request = model.submit(tokens, abele.Settings(**settings), self._take, adapter=adapter)

    def _take(self, event):
        self.events.append(event)
        if isinstance(event, abele.Generation | BaseException):
            self._last.put(event)
        if self._listener:
            self._listener(event)

    def result(self):
        return self._last.get(timeout=120)
