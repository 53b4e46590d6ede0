"""One request for completions, from its body to the end of its reply."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor
from typing import Any, TypeVar

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect

from halfbyte._core import Error
from halfbyte._serve.choice import Choice
from halfbyte._serve.engine import Ticket
from halfbyte._serve.errors import CLIENT_LEFT, ApiError
from halfbyte._serve.metrics import Metrics
from halfbyte._serve.replies import Reply, server_sent_event
from halfbyte._serve.served_model import ServedModel

MOST_BODY_BYTES = 8 * 2**20
BODY_SECONDS = 60.0
_MOST_SCORES_ON_THE_LOOP = 256
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # the second is for nginx
Result = TypeVar("Result")


class Exchange:
    """`workers` do whatever takes long enough to stall other requests' streams."""

    def __init__(
        self, request: Request, model: ServedModel, ticket: Ticket, workers: Executor, metrics: Metrics
    ) -> None:
        self._without_paths = model.without_paths
        self._request, self._ticket, self._workers, self._metrics = request, ticket, workers, metrics
        self._arrival = time.monotonic()
        self._watcher: asyncio.Task[None] | None = None
        self.status = CLIENT_LEFT  # until it has ended in another way

    async def respond(self, prepare: Callable[[bytes], Reply]) -> Response:
        body = await self._read_body()
        self._watcher = asyncio.create_task(self._watch_client())
        try:
            reply = await self._off_the_loop(prepare, body)
            self._ticket.reserve(len(reply.choices))
            for choice in reply.choices:
                self._ticket.submit(choice.prompt_ids, choice.settings)
        except Error as error:
            raise ApiError(400, self._without_paths(str(error))) from None
        if reply.is_streamed:
            return StreamingResponse(self._stream(reply), media_type="text/event-stream", headers=_STREAM_HEADERS)
        async for _ in self._progress(reply):
            pass
        return Response(await self._write(reply, reply.whole), media_type="application/json")

    def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()

    async def _read_body(self) -> bytes:
        too_large = f"the body is larger than the limit of {MOST_BODY_BYTES:,} bytes"
        if int(self._request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
            raise ApiError(413, too_large)
        body = bytearray()
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for piece in self._request.stream():
                    body += piece
                    if len(body) > MOST_BODY_BYTES:
                        raise ApiError(413, too_large)
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive within {BODY_SECONDS:g} seconds") from None
        except ClientDisconnect:
            raise ApiError(CLIENT_LEFT, "the client left") from None
        return bytes(body)

    async def _watch_client(self) -> None:
        await self._request.receive()  # after the body, only the news of a disconnection can come
        self._ticket.interrupt(CLIENT_LEFT, "the client left")

    async def _progress(self, reply: Reply) -> AsyncIterator[list[Choice]]:
        """The choices that have grown, until all have ended."""
        unfinished, is_first = len(reply.choices), True
        while unfinished:
            changed: dict[int, Choice] = {}
            for index, event in await self._ticket.events():
                if not (choice := reply.choices[index]).finish_reason:
                    if event.finish == "error":
                        raise ApiError(500, self._without_paths(event.error))
                    choice.read(event)
                    changed[index] = choice
                    if choice.finish_reason:
                        self._ticket.cancel(index)  # the scheduler knows nothing of stop strings
                        unfinished -= 1
            if is_first:
                self._metrics.first_token.observe(time.monotonic() - self._arrival)
                is_first = False
            yield list(changed.values())
        self._metrics.duration.observe(time.monotonic() - self._arrival)
        self.status = 200

    async def _stream(self, reply: Reply) -> AsyncIterator[bytes]:
        try:
            async for changed in self._progress(reply):
                if chunks := await self._write(reply, reply.chunks, changed):
                    yield chunks
            yield reply.last_chunks()
        except ApiError as error:
            self.status = error.status
            yield server_sent_event(error.body())

    async def _write(self, reply: Reply, write: Callable[..., bytes], *arguments: Any) -> bytes:
        scores = sum(len(choice.delta.scores) + len(choice.delta.prompt_scores) for choice in reply.choices)
        return await self._off_the_loop(write, *arguments) if scores > _MOST_SCORES_ON_THE_LOOP else write(*arguments)

    async def _off_the_loop(self, work: Callable[..., Result], *arguments: Any) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._workers, work, *arguments)
