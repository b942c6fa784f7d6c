"""`/v1/chat/completions`: replying to a conversation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from abele.generation.results import Generation, Piece, PromptScores, Token
from abele.server.errors import ApiError
from abele.server.job import Job, Json, finite, token_text
from abele.server.parameters import Parameters, take_settings
from abele.server.tool_calls import CallFormat, CallReader, schema_of_calls
from abele.text.messages import REASONING_KEYS, checked_message
from abele.text.tokenizer import Tokenizer

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_MESSAGE_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", *REASONING_KEYS}
# Clients send these back with a reply, empty.
_ECHOED_KEYS = {"refusal", "annotations", "parsed"}
_MOST_MESSAGES, _MOST_TOOLS = 10_000, 128


def chat_job(given: Parameters, tokenizer: Tokenizer, context: int, most_replies: int) -> Job:
    messages, tools = _take_messages(given), _take_tools(given)
    forced, offered = _take_choice(given, tools)
    is_parallel = given.take("parallel_tool_calls", bool, default=True)
    copies = given.take("n", int, 1, most_replies, default=1)
    variables = given.take("chat_template_kwargs", dict, default={})
    if taken := variables.keys() & {"messages", "tools", "add_generation_prompt"}:
        given.refuse("chat_template_kwargs", f"cannot set {', '.join(sorted(taken))}")
    for key, *neutral in (("store", False), ("modalities", ["text"]), ("service_tier", "auto", "default")):
        given.allow_only(key, *neutral)
    scores, top = given.take("logprobs", bool), given.take("top_logprobs", int, 0, 20, default=0)
    if top and not scores:
        given.refuse("top_logprobs", "needs 'logprobs' to be true")
    limits = [given.take(key, int, 1) for key in ("max_tokens", "max_completion_tokens")]
    most_tokens = min(filter(None, limits), default=None)
    settings = take_settings(given, max_tokens=most_tokens, logprobs=top if scores else None)
    given.finish()

    if offered and (settings.json_schema is not None or settings.regex is not None):
        given.refuse("tools", "cannot be combined with 'response_format' or 'regex'")
    if forced:
        settings = replace(settings, json_schema=schema_of_calls(forced))
    has_calls = any("tool_calls" in message for message in messages)
    form = CallFormat.of(tokenizer) if offered or has_calls else None
    if form and not form.shows_calls:
        messages = [form.as_text(message) if "tool_calls" in message else message for message in messages]
    prompt = tokenizer.encode_chat(messages, tools=offered, variables=variables, context=context)

    def new_choice(_: int) -> _Choice:
        reader = None
        if form and offered:
            ends = ("", "") if forced else (form.opening, form.closing)
            reader = CallReader(*ends, [tool["function"]["name"] for tool in offered])
        return _Choice(tokenizer, bool(scores), reader, is_parallel)

    objects = "chat.completion", "chat.completion.chunk"
    return Job(
        [prompt], copies, settings, new_choice, "chatcmpl", objects, form.special if form and offered else ()
    )


def _take_messages(given: Parameters) -> list[dict[str, Any]]:
    listed, messages = given.need("messages", list), []
    if not 0 < len(listed) <= _MOST_MESSAGES:
        given.refuse("messages", f"must have from 1 to {_MOST_MESSAGES:,} messages")
    for index, value in enumerate(listed):
        place = f"messages[{index}]"
        message = checked_message(value, place)
        if message["role"] not in _ROLES:
            given.refuse(f"{place}.role", f"must be one of {', '.join(_ROLES)}")
        if value.get("content") is None and message["role"] != "assistant":
            given.refuse(f"{place}.content", "is required")
        unknown = {key: item for key, item in message.items() if key not in _MESSAGE_KEYS}
        Parameters(
            {key: item for key, item in unknown.items() if item or key not in _ECHOED_KEYS}, place
        ).finish()
        known = {key: item for key, item in message.items() if key in _MESSAGE_KEYS}
        messages.append(known | {"role": _ROLES[message["role"]]})
    return messages


def _take_tools(given: Parameters) -> list[Json]:
    tools = given.take("tools", list, default=[])
    if len(tools) > _MOST_TOOLS or not all(isinstance(tool, dict) for tool in tools):
        given.refuse("tools", f"must have at most {_MOST_TOOLS} objects")
    for index, value in enumerate(tools):
        tool = Parameters(value, f"tools[{index}]")
        tool.allow_only("type", "function")
        function = tool.object("function")
        function.need("name", str)
        for key, kind in (("description", str), ("parameters", dict), ("strict", bool)):
            function.take(key, kind)
        function.finish()
        tool.finish()
    return tools


def _take_choice(given: Parameters, tools: list[Json]) -> tuple[list[Json], list[Json]]:
    """The functions of which one must be called, if any, and the tools that the model is shown."""
    choice = given.take("tool_choice", (str, dict), default="auto")
    functions = [tool["function"] for tool in tools]
    if choice == "none":
        return [], []
    if choice == "auto":
        if any(function.get("strict") for function in functions):
            message = "A 'strict' function is supported only where 'tool_choice' is required, or names it."
            raise ApiError(message, "tools", code="unsupported_value")
        return [], tools
    if isinstance(choice, dict):
        named = Parameters(choice, "tool_choice")
        named.allow_only("type", "function")
        name = named.object("function").need("name", str)
        functions = [function for function in functions if function["name"] == name]
    elif choice != "required":
        given.refuse("tool_choice", "must be none, auto, required or a function")
    if not functions:
        given.refuse("tool_choice", "asks for a function that is not in 'tools'")
    return functions, tools


class _Choice:
    def __init__(
        self, tokenizer: Tokenizer, scores: bool, reader: CallReader | None, is_parallel: bool
    ) -> None:
        self._tokenizer, self._scores, self._reader, self._is_parallel = (
            tokenizer,
            scores,
            reader,
            is_parallel,
        )
        self._opening = [self._chunk({"role": "assistant", "content": ""})]

    def chunks(self, event: PromptScores | Piece | Generation) -> list[Json]:
        chunks, self._opening = self._opening, []
        if isinstance(event, Piece):
            content = self._content(event.text)
            if content or self._scores:
                chunks.append(self._chunk({"content": content}) | {"logprobs": self._logprobs(event.tokens)})
        elif isinstance(event, Generation):
            rest, calls, reason = self._finish(event)
            chunks += [self._chunk({"content": rest})] if rest else []
            chunks += [self._chunk({"tool_calls": [{"index": n} | call]}) for n, call in enumerate(calls)]
            chunks.append(self._chunk({}) | {"finish_reason": reason})
        return chunks

    def whole(self, generation: Generation) -> Json:
        content = self._content(generation.text)
        rest, calls, reason = self._finish(generation)
        message: Json = {"role": "assistant", "content": content + rest, "refusal": None}
        if calls:
            message |= {"content": message["content"] or None, "tool_calls": calls}
        return {
            "message": message,
            "logprobs": self._logprobs(generation.logprobs or ()),
            "finish_reason": reason,
        }

    def _content(self, text: str) -> str:
        return self._reader.push(text) if self._reader else text

    def _finish(self, generation: Generation) -> tuple[str, list[Json], str]:
        rest, calls = self._reader.finish() if self._reader else ("", [])
        reason = "tool_calls" if calls and generation.finish_reason == "stop" else generation.finish_reason
        return rest, calls if self._is_parallel else calls[:1], reason

    def _logprobs(self, tokens: Sequence[Token]) -> Json | None:
        if not self._scores:
            return None
        content = [
            self._scored(token.id, token.logprob)
            | {"top_logprobs": [self._scored(*top) for top in token.top]}
            for token in tokens
        ]
        return {"content": content, "refusal": None}

    def _scored(self, token: int, logprob: float | None) -> Json:
        spelled = self._tokenizer.token_bytes(token)
        return {"token": token_text(spelled), "logprob": finite(logprob), "bytes": list(spelled)}

    @staticmethod
    def _chunk(delta: Json) -> Json:
        return {"delta": delta, "logprobs": None, "finish_reason": None}
