"""Who may ask: the checks of the `Host`, `Origin` and `Authorization` headers.

Any web page can make a browser send requests to the loopback address. Those have the page's `Origin`, or its
`Host` if the page has pointed its own name at this machine.
"""

import hmac
import ipaddress
import re
from collections.abc import Collection
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from abele.errors import AbeleError
from abele.server.errors import ApiError

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::\d+)?")
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/\s*]+")


@dataclass(frozen=True)
class Access:
    """The `key` that requests need, if any, and the further `hosts` and `origins` that they may have."""

    key: str | None = None
    hosts: Collection[str] = ()
    origins: Collection[str] = ()

    def __post_init__(self) -> None:
        if self.key is not None and not re.fullmatch(r"[!-~]+", self.key):
            raise AbeleError("The API key must be printable ASCII with no spaces, and cannot be empty.")
        origins = [origin.lower().rstrip("/") for origin in self.origins]
        for origin in origins:
            if origin != "*" and not _ORIGIN.fullmatch(origin):
                raise AbeleError(f"{origin!r} is not an origin such as http://localhost:3000.")
        object.__setattr__(self, "origins", origins)
        object.__setattr__(self, "hosts", [_name_in(host) or host.lower() for host in self.hosts])


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def guarded(app: ASGIApp, access: Access) -> ASGIApp:
    """`app`, for the requests that `access` allows."""

    async def with_key(scope: Scope, receive: Receive, send: Send) -> None:
        refusal = _wrong_key(scope, access)
        await (refusal.response() if refusal else app)(scope, receive, send)

    # A browser asks what it may send before it sends the key.
    for_browsers = CORSMiddleware(with_key, list(access.origins), ["GET", "POST"], ["*"])

    async def from_allowed(scope: Scope, receive: Receive, send: Send) -> None:
        refusal = _foreign(scope, access)
        await (refusal.response() if refusal else for_browsers)(scope, receive, send)

    return from_allowed


def _foreign(scope: Scope, access: Access) -> ApiError | None:
    headers = Headers(scope=scope)
    host = ",".join(headers.getlist("host"))
    name, reached = _name_in(host), scope["server"][0]
    if "*" not in access.hosts and not (name in ("localhost", reached, *access.hosts) or is_loopback(name)):
        return ApiError(f"The Host {host!r} is not allowed. Start the server with --allow-host.", status=403)
    for origin in headers.getlist("origin"):
        if "*" not in access.origins and origin not in access.origins:
            message = f"The Origin {origin!r} is not allowed. Start the server with --allow-origin."
            return ApiError(message, status=403)
    return None


def _wrong_key(scope: Scope, access: Access) -> ApiError | None:
    if access.key is None or scope["path"] == "/health":
        return None
    scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
    if scheme.lower() == "bearer" and hmac.compare_digest(key.strip().encode(), access.key.encode()):
        return None
    message = "The API key is missing or wrong. Send the header 'Authorization: Bearer KEY'."
    return ApiError(message, status=401, code="invalid_api_key")


def _name_in(host: str) -> str:
    """The name or address in a `Host` header, which is empty if that is malformed."""
    found = _HOST.fullmatch(host.lower())
    return (found[1] or found[2]) if found else ""
