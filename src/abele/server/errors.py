"""Errors in the shape that OpenAI's clients read, and the JSON that the server writes."""

import json
import sys
import traceback
from typing import Any

from starlette.responses import Response

from abele.errors import AbeleError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_LONGEST_MESSAGE = 1000


def to_json(value: Any) -> str:
    # In ASCII, since some clients end a line at U+2028, and a request may have held half a surrogate pair.
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def json_response(value: Any, status: int = 200) -> Response:
    return Response(to_json(value), status, _HEADERS.get(status), "application/json")


class ApiError(Exception):
    """A refusal with an HTTP `status`, and perhaps the `param` at fault and a `code` for programs."""

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        message = str(self)[:_LONGEST_MESSAGE]
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return json_response(self.body(), self.status)


def as_api_error(error: BaseException, status: int = 400) -> ApiError:
    """What a client is told of `error`. One that names its cause to the user gets `status`."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, AbeleError | MemoryError):
        is_long = "prompt is too long" in str(error)
        return ApiError(str(error), status=status, code="context_length_exceeded" if is_long else None)
    # The message is left out, as it may quote a prompt.
    frames = "".join(traceback.format_tb(error.__traceback__))
    print(f"A request failed with {type(error).__name__}:\n{frames}", file=sys.stderr, flush=True)
    return ApiError("The server failed. Its standard error says where.", status=500)
