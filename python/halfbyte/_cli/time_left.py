"""Progress of a job that takes minutes or hours, on a terminal and in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from halfbyte._calls import Progress
from halfbyte._cli import console

_SECONDS_BETWEEN_LINES = 30


class Estimate:
    """From the whole run's pace, since a step can take longer than the window of a bar's own estimate."""

    def __init__(self) -> None:
        self._first: tuple[float, float] | None = None
        self._last = (0.0, 0.0)

    def describe(self, share: float, now: float) -> str:
        # A job that was resumed does not start at zero.
        if self._first is None or share != self._last[0]:
            self._last = (share, now)
            self._first = self._first or self._last
        if share <= self._first[0]:
            return "time left unknown"
        seconds = (1 - share) * (self._last[1] - self._first[1]) / (share - self._first[0]) - (now - self._last[1])
        minutes = round(seconds / 60)
        return f"about {minutes} min left" if minutes > 1 else "a minute or less left"


@contextmanager
def progress(label: str) -> Iterator[Progress]:
    """A `(done, total)` callback that draws a bar on a terminal, and elsewhere writes a line now and then."""
    estimate = Estimate()
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import BarColumn, TaskProgressColumn
        from rich.progress import Progress as Bars

        columns = (label, BarColumn(), TaskProgressColumn(), "{task.description}")
        with Bars(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bars:
            task = bars.add_task("", total=None)
            yield lambda done, total: bars.update(
                task, completed=done, total=total, description=estimate.describe(done / total, time.monotonic())
            )
        return
    written = time.monotonic()

    def write_line(done: int, total: int) -> None:
        nonlocal written
        now = time.monotonic()
        left = estimate.describe(done / total, now)
        if now - written >= _SECONDS_BETWEEN_LINES:
            console.note(f"{label}: {done / total:.0%}, {left}")
            written = now

    yield write_line
