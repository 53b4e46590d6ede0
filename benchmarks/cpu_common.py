"""What the CPU benchmarks share: a description of the machine, its memory bandwidth, and interleaved timing."""

import argparse
import os
import platform
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from checks import require
from common import seconds

# Both sides' workers spin for a while after their last job, and would slow the next contestant.
SETTLE_SECONDS = 0.1


def parser_for(description: str | None, rounds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--folder", type=Path, help="keep the checkpoints here, and reuse them")
    return parser


def processor_name() -> str:
    fields = dict(line.split(":", 1) for line in Path("/proc/cpuinfo").read_text().splitlines() if ":" in line)
    found = {name.strip(): value.strip() for name, value in fields.items()}
    if "model name" not in found:
        return platform.machine()
    return f"{found['model name']} (family {found.get('cpu family')}, model {found.get('model')})"


def run_in_folder(run: Callable[[Path, argparse.Namespace], None], args: argparse.Namespace) -> None:
    """Gives `run` the user's `--folder`, or else a temporary one."""
    with tempfile.TemporaryDirectory() as temporary:
        run(args.folder or Path(temporary), args)


def check(what: str, error: float, bound: float) -> None:
    print(f"{what}: relative error {error:.4f} (at most {bound})")
    require(error, bound, what)


def interleave(contestants: Mapping[str, Callable[[], Sequence[float]]], rounds: int) -> dict[str, list[float]]:
    """The median of each figure that each contestant returns. They take turns, so that noise reaches them alike."""
    samples: dict[str, list[Sequence[float]]] = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, measure in contestants.items():
            time.sleep(SETTLE_SECONDS)
            samples[name].append(measure())
    return {name: [statistics.median(figure) for figure in zip(*rows, strict=True)] for name, rows in samples.items()}


class MemoryReader:
    """Reads an array far larger than any cache, a part for each thread."""

    def __init__(self, threads: int, size_bytes: int = 2 << 30) -> None:
        self._array = np.ones(size_bytes // 4, np.uint32)
        self._parts = np.array_split(self._array, threads)

    def bytes_per_second(self) -> float:
        with ThreadPoolExecutor(len(self._parts)) as pool:
            return self._array.nbytes / min(seconds(lambda: list(pool.map(np.max, self._parts))) for _ in range(3))
