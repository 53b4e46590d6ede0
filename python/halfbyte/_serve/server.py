"""The socket, and the server's life from its first request to the end of its last."""

import asyncio
import os
import socket
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import FrameType

import uvicorn

from halfbyte._core import Error
from halfbyte._serve.access import is_loopback
from halfbyte._serve.app import create_app
from halfbyte._serve.engine import Engine
from halfbyte._serve.served_model import ServedModel

_WORKERS = 4
# While a worker runs Python, the event loop waits this long for the GIL after each write to a stream.
_SWITCH_SECONDS = 0.0005
_UNREAD_MILLISECONDS = 60_000
# Longer than the 5 seconds for which clients keep a connection, or both could act on it at the same moment.
_KEEP_ALIVE_SECONDS = 75
_SECONDS_FOR_LAST_WORDS = 2


def bind(host: str, port: int, has_key: bool) -> socket.socket:
    """Connections are refused until the server runs, but a bad address fails before the model has loaded."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (has_key or is_loopback(str(address[0]))):
            raise Error(f"other machines can reach --host {host}, so it needs --api-key or HALFBYTE_API_KEY")
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        # Connections inherit these, so that a client that vanishes or stops reading loses its place.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _UNREAD_MILLISECONDS // 1000)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_MILLISECONDS)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise Error(f"cannot listen on {host}, port {port}: {error}") from None
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


def serve(
    listener: socket.socket,
    model: ServedModel,
    engine: Engine,
    *,
    api_key: str | None,
    drain_seconds: int,
    on_ready: Callable[[], object],
) -> None:
    """Returns after SIGTERM or Ctrl-C, once the requests under way have ended."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its batches hold one text each
    sys.setswitchinterval(_SWITCH_SECONDS)
    with ThreadPoolExecutor(_WORKERS) as workers:
        config = uvicorn.Config(
            create_app(model, engine, workers, api_key),
            http="h11",  # which, unlike httptools, limits the size of headers
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=drain_seconds + _SECONDS_FOR_LAST_WORDS,
        )
        asyncio.run(_Server(config, engine, drain_seconds, on_ready).serve([listener]))


class _Server(uvicorn.Server):
    def __init__(
        self, config: uvicorn.Config, engine: Engine, drain_seconds: int, on_ready: Callable[[], object]
    ) -> None:
        super().__init__(config)
        self._engine, self._drain_seconds, self._on_ready = engine, drain_seconds, on_ready

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        self._loop = asyncio.get_running_loop()
        stepping = asyncio.create_task(self._engine.run())
        stepping.add_done_callback(lambda _: self._exit_within(0))
        try:
            await super().serve(sockets)
        finally:
            self._engine.stop()
            await stepping

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._loop.call_soon_threadsafe(lambda: self._exit_within(0 if self.should_exit else self._drain_seconds))

    def _exit_within(self, seconds: int) -> None:
        self.should_exit = True
        self._loop.call_later(seconds, self._engine.interrupt_all, 503, "the server is shutting down")
