"""The native scheduler, which steps on a thread of its own and never takes the GIL, as the event loop sees it."""

import asyncio
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from halfbyte import _core
from halfbyte._language import LanguageModel
from halfbyte._serve.errors import ApiError

Event = _core.SchedulerEvent


class Engine:
    """At most `batch` sequences run, and `queue` more wait."""

    def __init__(self, model: LanguageModel, batch: int, queue: int, cache_bytes: int, *, drafts: int | None) -> None:
        self._model = model
        self.scheduler = _core.Scheduler(model._native, max_sequences=batch, cache_bytes=cache_bytes, drafts=drafts)
        self.places = batch + queue
        self.free_places = self.places
        self.listeners: dict[int, Callable[[Event], None]] = {}  # by the scheduler's id of a sequence
        self._tickets: set[Ticket] = set()

    def check(self, settings: _core.GenerateSettings) -> None:
        """Raises if the scheduler refuses these settings whatever the prompt. Nothing runs."""
        self.scheduler.cancel(self.scheduler.submit([0], settings))

    async def run(self) -> None:
        """Until `stop`, or a failure of the scheduler."""
        loop, has_events = asyncio.get_running_loop(), os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        loop.add_reader(has_events, self._deliver, has_events)
        try:
            await asyncio.to_thread(self._step_until_stopped, has_events)
        finally:
            loop.remove_reader(has_events)
            os.close(has_events)

    def stop(self) -> None:
        self.scheduler.stop()

    @contextmanager
    def admit(self) -> Iterator["Ticket"]:
        """A place for one request. Leaving the block cancels whatever it still has under way."""
        ticket = Ticket(self)
        self._tickets.add(ticket)
        try:
            ticket.reserve(1)
            yield ticket
        finally:
            self._tickets.remove(ticket)
            ticket.release()

    def interrupt_all(self, status: int, message: str) -> None:
        for ticket in self._tickets:
            ticket.interrupt(status, message)

    def _step_until_stopped(self, has_events: int) -> None:
        with self._model._lock:
            self.scheduler.run(has_events)

    def _deliver(self, has_events: int) -> None:
        os.eventfd_read(has_events)
        for event in self.scheduler.take_events():
            if event.finish == "error":
                logging.getLogger(__name__).error("a request failed: %s", event.error)
            if listener := self.listeners.get(event.request):
                listener(event)


class Ticket:
    """One request's places in the engine, and the events of its sequences."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._places = 0
        self._sequences: list[int] = []
        self._events: list[tuple[int, Event]] = []
        self._interruption: tuple[int, str] | None = None
        self._has_news = asyncio.Event()

    def reserve(self, places: int) -> None:
        """Holds this many in all."""
        if places > self._engine.places:
            raise ApiError(400, f"the request asks for {places} choices, and the limit is {self._engine.places}")
        if places - self._places > self._engine.free_places:
            raise ApiError(429, "the queue is full; try again shortly", code="queue_full")
        self._engine.free_places -= places - self._places
        self._places = places

    def submit(self, prompt_ids: Sequence[int], settings: _core.GenerateSettings) -> None:
        self._raise_interruption()
        index, sequence = len(self._sequences), self._engine.scheduler.submit(prompt_ids, settings)
        self._sequences.append(sequence)
        self._engine.listeners[sequence] = lambda event: self._receive(index, event)

    async def events(self) -> list[tuple[int, Event]]:
        """All that have come since the last call, each with its sequence's place in the order of `submit`."""
        await self._has_news.wait()
        self._raise_interruption()
        self._has_news.clear()
        events, self._events = self._events, []
        return events

    def cancel(self, index: int) -> None:
        if self._engine.listeners.pop(self._sequences[index], None):
            self._engine.scheduler.cancel(self._sequences[index])

    def interrupt(self, status: int, message: str) -> None:
        """Makes the request fail with this `ApiError`."""
        self._interruption = self._interruption or (status, message)
        self._has_news.set()

    def release(self) -> None:
        for index in range(len(self._sequences)):
            self.cancel(index)
        self.reserve(0)

    def _receive(self, index: int, event: Event) -> None:
        self._events.append((index, event))
        self._has_news.set()

    def _raise_interruption(self) -> None:
        if self._interruption:
            raise ApiError(*self._interruption)
