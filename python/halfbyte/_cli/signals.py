"""Stopping cleanly."""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any, TypeVar

from halfbyte._calls import Progress
from halfbyte._cli.console import note

# SIGHUP comes when the terminal closes.
_ENDINGS = (signal.SIGTERM, signal.SIGHUP)
_SECONDS_TO_STOP = 1.0
Result = TypeVar("Result")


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


def run_interruptibly(work: Callable[[Progress], Result], progress: Progress, *, saves: bool = False) -> Result:
    """Runs `work` on a thread, so that Ctrl-C need not wait for the end of a block, which takes a CPU minutes.

    Work that `saves` after its last step is left to finish that.
    """
    stopping, finishing = threading.Event(), threading.Event()
    outcome: Future[Result] = Future()

    def on_block(done: int, total: int) -> None:
        if saves and done == total:
            finishing.set()
        if stopping.is_set():
            raise KeyboardInterrupt
        progress(done, total)

    def run_work() -> None:
        try:
            outcome.set_result(work(on_block))
        except BaseException as error:
            outcome.set_exception(error)

    worker = threading.Thread(target=run_work, daemon=True)
    try:
        worker.start()
        while not _is_done_within(outcome, 0.1):
            pass
    except (KeyboardInterrupt, SystemExit) as stop:  # the second is SIGTERM, under `unwinding_on_sigterm`
        stopping.set()
        if not _is_done_within(outcome, _SECONDS_TO_STOP) and not finishing.is_set():
            # Nothing is being written, and the interpreter cannot shut down under a running kernel.
            note("\nhalfbyte: interrupted")
            os._exit(int(stop.code or 0) if isinstance(stop, SystemExit) else 128 + signal.SIGINT)
        raise
    finally:
        worker.join()
    return outcome.result()


def _is_done_within(outcome: Future[Any], seconds: float) -> bool:
    return bool(wait([outcome], seconds).done)
