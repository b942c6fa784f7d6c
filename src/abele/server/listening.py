"""The socket, and the HTTP server on it."""

import contextlib
import signal
import socket
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp

from abele.errors import AbeleError
from abele.server.guards import Access, is_loopback


class Listener:
    """Takes an address at once, so that a wrong one is known before a model is loaded."""

    def __init__(self, host: str, port: int, access: Access) -> None:
        self._name = f"{host} port {port}"
        with self._explained():
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
            # Clients that know only IPv4 must reach "localhost" too.
            family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
            if access.key is None and not is_loopback(str(address[0])):
                raise AbeleError(f"Other machines can reach {host}, so it needs --api-key or ABELE_API_KEY.")
            self._socket = socket.socket(family, kind, protocol)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._socket.bind(address)

    def listen(self) -> str:
        """Start to take connections, and give their URL."""
        with self._explained():
            self._socket.listen()
        host, port = self._socket.getsockname()[:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def serve(self, server: uvicorn.Server) -> None:
        """Run until SIGTERM or Ctrl-C, and then until the requests under way are answered."""
        server.run([self._socket])

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UnicodeError) as error:
            raise AbeleError(
                f"Cannot listen on {self._name}: {getattr(error, 'strerror', error)}."
            ) from error


def http_server(app: ASGIApp) -> uvicorn.Server:
    """One that logs no requests, and trusts no header to say who the client is."""
    options = {"access_log": False, "proxy_headers": False, "server_header": False}
    return uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", log_level="warning", **options))  # type: ignore[arg-type]


def stop_on_signals(server: uvicorn.Server) -> None:
    """Uvicorn raises a signal again once it has stopped, which by default would end us with a failure."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
