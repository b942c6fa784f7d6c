"""The parameters of a request. Each is taken by the code that honours it, and any that is left is refused."""

import json
import math
from typing import Any, NoReturn

from abele.generation.settings import Settings
from abele.server.errors import ApiError

NUMBER = (int, float)
_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "an object",
}
# The kind and range of the settings that both endpoints have. `Settings` checks the rest.
_SETTINGS: dict[str, tuple[Any, ...]] = {
    "temperature": (NUMBER, 0, 2),
    "top_p": (NUMBER, 0, 1),
    "min_p": (NUMBER, 0, 1),
    "top_k": (int, -1),
    "presence_penalty": (NUMBER, -2, 2),
    "frequency_penalty": (NUMBER, -2, 2),
    "repetition_penalty": (NUMBER, 0),
    "min_tokens": (int, 0),
    "seed": (int, -(2**63), 2**64 - 1),
    "stop": ((str, list),),
    "regex": (str,),
    "ignore_eos": (bool,),
    "speculate": (bool,),
}
# These identify the caller or the request, and ask for nothing.
_LABELS = {"user": str, "safety_identifier": str, "prompt_cache_key": str, "metadata": dict}
_LONGEST_STOP = 1000


class Parameters:
    """The keys of a JSON object, whose own name in the request is `within`. Null counts as absent."""

    def __init__(self, values: dict[str, Any], within: str = "") -> None:
        self._left = {key: value for key, value in values.items() if value is not None}
        self._prefix = f"{within}." if within else ""

    @classmethod
    def parse(cls, body: bytes) -> "Parameters":
        try:
            values = json.loads(body, parse_constant=_no_constant)
        except (ValueError, RecursionError) as error:
            raise ApiError(f"The body is not valid JSON: {error}.") from error
        if not isinstance(values, dict):
            raise ApiError("The body must be a JSON object.")
        return cls(values)

    def take(
        self, key: str, kinds: Any, least: float = -math.inf, most: float = math.inf, default: Any = None
    ) -> Any:
        """The value of `key`, which must be of one of the `kinds` and, if a number, in the range."""
        if key not in self._left:
            return default
        value, kinds = self._left.pop(key), kinds if isinstance(kinds, tuple) else (kinds,)
        if type(value) not in kinds:
            words = [_KINDS[kind] for kind in kinds if not (kind is int and float in kinds)]
            self.refuse(key, f"must be {' or '.join(words)}")
        if type(value) in NUMBER and not least <= value <= most:
            self.refuse(key, f"must be at least {least}" if value < least else f"can be at most {most}")
        return value

    def need(self, key: str, kinds: Any) -> Any:
        if key not in self._left:
            self.refuse(key, "is required")
        return self.take(key, kinds)

    def object(self, key: str) -> "Parameters":
        """The keys of the object at `key`, which are none if it is absent."""
        return Parameters(self.take(key, dict, default={}), self._prefix + key)

    def allow_only(self, key: str, *neutral: Any) -> None:
        """For a parameter that is not implemented, but has values that ask for nothing."""
        if key in self._left and self._left.pop(key) not in neutral:
            self.refuse(key, f"is supported only as {json.dumps(neutral[0])}", "unsupported_value")

    def finish(self) -> None:
        for key in self._left:
            self.refuse(key, "is not a parameter that this server implements", "unsupported_parameter")

    def refuse(self, key: str, reason: str, code: str | None = None) -> NoReturn:
        name = self._prefix + key[:100]
        raise ApiError(f"'{name}' {reason}.", name, code=code)

    def __bool__(self) -> bool:
        return bool(self._left)


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")


def take_settings(given: Parameters, **more: Any) -> Settings:
    """The settings that both endpoints share, and an endpoint's own."""
    for key, kind in _LABELS.items():
        given.take(key, kind)
    values = {key: value for key, spec in _SETTINGS.items() if (value := given.take(key, *spec)) is not None}
    if values.get("top_k") == -1:
        values["top_k"] = 0
    if values.get("top_p") == 0:
        values |= {"top_p": 1, "top_k": 1}
    if "seed" in values:
        values["seed"] %= 2**64
    stops = [values["stop"]] if isinstance(values.get("stop"), str) else values.get("stop", [])
    if not all(isinstance(stop, str) and 0 < len(stop) <= _LONGEST_STOP for stop in stops):
        given.refuse("stop", f"must have strings of 1 to {_LONGEST_STOP} characters")
    return Settings(**values, logit_bias=_take_bias(given), json_schema=_take_schema(given), **more)


def _take_bias(given: Parameters) -> dict[int, float] | None:
    biases = given.take("logit_bias", dict, default={})
    for token, bias in biases.items():
        if not (token.isdecimal() and len(token) < 10 and type(bias) in NUMBER and -100 <= bias <= 100):
            given.refuse("logit_bias", "must map token ids to numbers from -100 to 100")
    return {int(token): bias for token, bias in biases.items()} or None


def _take_schema(given: Parameters) -> dict[str, Any] | None:
    wanted = given.object("response_format")
    kind = wanted.need("type", str) if wanted else "text"
    if kind not in ("text", "json_object", "json_schema"):
        wanted.refuse("type", "must be text, json_object or json_schema")
    schema = {"type": "object"} if kind == "json_object" else None
    if kind == "json_schema":
        details = wanted.object("json_schema")
        schema = details.need("schema", dict)
        # The schema is always enforced, and is not shown to the model.
        for key, kinds in (("name", str), ("description", str), ("strict", bool)):
            details.take(key, kinds)
        details.finish()
    wanted.finish()
    return schema
