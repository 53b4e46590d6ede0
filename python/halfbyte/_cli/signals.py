"""Stopping cleanly."""

import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

# SIGHUP comes when the terminal closes.
_ENDINGS = (signal.SIGTERM, signal.SIGHUP)


@contextmanager
def _handling(handlers: Mapping[signal.Signals, Callable[[int, Any], object]]) -> Iterator[None]:
    """Only the main thread gets signals, so elsewhere this does nothing."""
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number, handler in handlers.items() if is_main}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """Lets a job that `kill`, `timeout` or a scheduler stops remove its unfinished output, as it does on Ctrl-C."""

    def stop(number: int, frame: object) -> None:
        raise SystemExit(128 + number)

    with _handling({number: stop for number in _ENDINGS if signal.getsignal(number) == signal.SIG_DFL}):
        yield


@contextmanager
def held_back() -> Iterator[Callable[..., None]]:
    """Ctrl-C and the like take effect only inside the function that this gives, or when the block ends."""
    usual: dict[Any, Any] = {number: signal.getsignal(number) for number in (signal.SIGINT, *_ENDINGS)}
    waiting: list[int] = []

    def deliver(*progress: int) -> None:
        while waiting:
            number = waiting.pop()
            usual[number](number, None)

    with _handling({number: lambda got, frame: waiting.append(got) for number in usual if callable(usual[number])}):
        yield deliver
    deliver()
