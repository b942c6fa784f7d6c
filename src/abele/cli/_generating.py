"""What `generate`, `chat` and `serve` share: options, and printing a reply."""

import dataclasses
import inspect
import json
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import abele
from abele._files import read_json
from abele._instances import is_first, replicas_for_command
from abele.cli import _common
from abele.cli._common import ProgressDisplay, checked_kernel
from abele.generation.settings import Settings
from abele.loading import load
from abele.text.messages import Message

Draft = Annotated[
    str | None, Option(help="A smaller model with the same tokenizer, which guesses tokens ahead.")
]
KvCache = Annotated[str | None, Option(help="The most memory for keys and values, such as 500MB or 4GB.")]
KvCacheBits = Annotated[
    int | None, Option(help="8, 16 or 32 for keys and values.", show_default="by the weights")
]

_JSON_FIELDS = (
    *("text", "tokens", "prompt_tokens", "finish_reason"),
    *("tokens_per_second", "prompt_tokens_per_second", "kernel"),
)


def bytes_in(size: str | None) -> int | None:
    """The number of bytes in a size such as "1.5GB" or "512 MiB"."""
    if size is None:
        return None
    if not (found := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", size.strip().lower())):
        raise abele.AbeleError(f"{size!r} is not a size such as 500MB or 4GB.")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))


def _setting(text: str) -> Any:
    return Option(help=text, show_default="the model's", rich_help_panel="Sampling")


def _sampling(text: str) -> Any:
    return Option(help=text, rich_help_panel="Sampling")


@dataclass(frozen=True)
class Options:
    """Those of `generate` and `chat`."""

    model: _common.Model = None
    revision: _common.Revision = None
    adapter: _common.Adapter = None
    system: Annotated[str | None, Option(help="A system message.")] = None
    max_tokens: Annotated[int | None, Option(min=1, help="The most tokens to generate.")] = None
    temperature: Annotated[float | None, _setting("0 always takes the likeliest token.")] = None
    top_k: Annotated[int | None, _setting("Draw from so many of the likeliest tokens; 0 for all.")] = None
    top_p: Annotated[float | None, _setting("Draw from the likeliest tokens that total this.")] = None
    min_p: Annotated[float | None, _setting("Draw from tokens this likely, relative to the likeliest.")] = (
        None
    )
    repetition_penalty: Annotated[float | None, _setting("Above 1, makes earlier tokens less likely.")] = None
    presence_penalty: Annotated[float | None, _sampling("Is taken off the logits of the reply's tokens.")] = (
        None
    )
    frequency_penalty: Annotated[float | None, _sampling("The same, for each time that they came.")] = None
    seed: Annotated[int | None, _sampling("Makes the reply repeatable.")] = None
    stop: Annotated[list[str] | None, _sampling("A text that ends the reply. May be repeated.")] = None
    json_schema: Annotated[Path | None, _sampling("A file with a JSON schema that the reply fits.")] = None
    regex: Annotated[str | None, _sampling("A regular expression that the reply matches.")] = None
    ignore_eos: Annotated[bool, _sampling("Go on past the model's end of a reply.")] = False
    speculate: Annotated[bool, Option(help="Guess tokens ahead, which changes only the speed.")] = True
    draft: Draft = None
    kv_cache: KvCache = None
    kv_cache_bits: KvCacheBits = None
    quantize: _common.Quantize = True
    dtype: _common.Dtype = None
    int8_activations: _common.Int8Activations = True
    replicas: Annotated[int | None, Option(help="Parts to cut each layer into.", show_default="1")] = None
    as_json: _common.Json = False


def taking_options(verb: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of `Options` in place of the `**options` of `verb`."""
    own = [p for p in inspect.signature(verb).parameters.values() if p.kind is not p.VAR_KEYWORD]
    parameters = [*own, *inspect.signature(Options).parameters.values()]
    verb.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    verb.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return verb


class Speaker:
    """Prints a model's replies. Making one refuses bad options, before a download can start."""

    def __init__(self, options: Options, progress: ProgressDisplay) -> None:
        checked_kernel()
        self._options, self._progress, self._replicas = (
            options,
            progress,
            replicas_for_command(options.replicas),
        )
        names = {field.name for field in dataclasses.fields(Settings)}
        self._settings = {name: value for name, value in vars(options).items() if name in names}
        self._settings["json_schema"] = options.json_schema and read_json(options.json_schema)
        Settings(**self._settings)
        self.opening: list[Message] = (
            [{"role": "system", "content": options.system}] if options.system else []
        )
        self.said = ""

    def load(self) -> None:
        options = self._options
        self._model = load(
            options.model,
            revision=options.revision,
            adapter=options.adapter,
            quantize=options.quantize,
            dtype=options.dtype,
            int8_activations=options.int8_activations,
            replicas=self._replicas,
            draft=options.draft,
            kv_cache_bytes=bytes_in(options.kv_cache),
            kv_cache_bits=options.kv_cache_bits,
            max_batch=1,
            progress=self._progress,
        )

    def answer(self, messages: Sequence[Message]) -> None:
        """Print the reply. However it ends, `said` has as much as came."""
        self.said = ""
        reply = self._model.generate(messages, on_text=self._show, **self._settings)
        self._progress.clear()
        if is_first():
            self._report(reply)

    def _show(self, text: str) -> None:
        self._progress.clear()
        self.said += text
        if not self._options.as_json and is_first():
            print(text, end="", flush=True)

    def _report(self, reply: abele.Generation) -> None:
        if self._options.as_json:
            print(json.dumps({name: getattr(reply, name) for name in _JSON_FIELDS}), flush=True)
            return
        print(flush=True)
        if reply.finish_reason == "length":
            print(f"abele: The reply was cut short by {self._limit_of(reply)}.", file=sys.stderr)
        decoding = f"{reply.tokens} tokens at {reply.tokens_per_second:.1f} a second"
        prompt = f"prompt of {reply.prompt_tokens} at {reply.prompt_tokens_per_second:.0f} a second"
        print(f"[{decoding}; {prompt}; {reply.kernel}]", file=sys.stderr)

    def _limit_of(self, reply: abele.Generation) -> str:
        length = reply.prompt_tokens + reply.tokens
        if reply.tokens == self._options.max_tokens:
            return f"--max-tokens {reply.tokens}"
        if length == self._model.context:
            return f"the model's context of {length} tokens"
        if length == self._model.load().kv_capacity:
            return f"the KV cache's room for {length} tokens, which --kv-cache sets"
        return "the limit in the model's generation_config.json, which --max-tokens overrides"
