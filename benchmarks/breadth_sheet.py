"""The rows of `breadth.py`: each job's time beside its floor or its peer's."""

import gc
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

WORST = 20
MOST_CHARACTERS = 500
# A job that loses less than this is too short to rank by one run.
NOTICEABLE_SECONDS = 0.2


@dataclass(frozen=True)
class Row:
    job: str
    interface: str
    size: str
    seconds: float
    beside: str
    their_seconds: float

    @property
    def ratio(self) -> float:
        return self.seconds / self.their_seconds

    def __str__(self) -> str:
        times = f"{self.seconds:8.3f} s {self.their_seconds:8.3f} s {self.ratio:6.1f}x"
        return f"{self.job:28}{self.interface:9}{self.size:6}{times} {self.beside}"


class Sheet:
    def __init__(self, timeout: int) -> None:
        self.rows: list[Row] = []
        self.failures: list[str] = []
        self._timeout, self._size = timeout, ""
        signal.signal(signal.SIGALRM, self._stop)

    @contextmanager
    def part(self, name: str, size: str) -> Iterator[None]:
        """A failure ends its part, and the others go on."""
        self._size = size
        try:
            yield
        except (Exception, SystemExit) as error:
            self.failures.append(f"{name}, {size}: {error!r:.{MOST_CHARACTERS}}")
            print(self.failures[-1], flush=True)
        gc.collect()
        torch.cuda.empty_cache()

    def time(self, job: str, interface: str, work: Callable[[], Any], floor: float | Callable[[Any], float]) -> Any:
        """Returns the result of `work`, on which the floor may depend."""
        result, seconds = self._timed(work)
        self._add(Row(job, interface, self._size, seconds, "floor", floor(result) if callable(floor) else floor))
        return result

    def race(
        self, job: str, interface: str, work: Callable[[], Any], peer: str, their_work: Callable[[], Any]
    ) -> tuple[Any, Any]:
        """Returns both results."""
        (theirs, their_seconds), (ours, seconds) = self._timed(their_work), self._timed(work)
        self._add(Row(job, interface, self._size, seconds, peer, their_seconds))
        return ours, theirs

    def print_ranking(self) -> None:
        slow = [row for row in self.rows if row.seconds - row.their_seconds >= NOTICEABLE_SECONDS]
        print(f"\nThe worst of {len(self.rows)} rows:")
        print(*sorted(slow, key=lambda row: -row.ratio)[:WORST], *self.failures, sep="\n")

    def _add(self, row: Row) -> None:
        self.rows.append(row)
        print(row, flush=True)

    def _timed(self, work: Callable[[], Any]) -> tuple[Any, float]:
        signal.alarm(self._timeout)
        try:
            start = time.perf_counter()
            result = work()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            return result, time.perf_counter() - start
        finally:
            signal.alarm(0)

    def _stop(self, *_: object) -> None:
        raise TimeoutError(f"a job took over {self._timeout} s")


def require_same(what: str, ours: object, expected: object) -> None:
    if ours != expected:
        raise SystemExit(f"{what} differs between interfaces")
