"""Fills an NVIDIA GPU, and checks that halfbyte explains each failure, goes on, and keeps nothing.

    python tests/exhaust_gpu.py

It takes all of the GPU's memory, so it needs the GPU to itself and is no part of the test suite. Unlike the tests
that fail our own allocations, it reaches those of the driver and of cuBLASLt.
"""

import ctypes
import gc
import hashlib
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import halfbyte
from halfbyte import _cli

MEGABYTE = 2**20
PAGE = 2 * MEGABYTE
TOKENS = list(range(700))
CLIP = {"width": 256, "height": 256, "frames": 22, "steps": 1, "text_tokens": 20}
Job = Callable[[Any], bytes]


class Gpu:
    def __init__(self) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        context = ctypes.c_void_p()
        self._driver.cuInit(0)
        self._driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        self._driver.cuCtxSetCurrent(context)
        # Most of the GPU is taken once, since that takes long.
        self._take(self.free_bytes() - 6000 * MEGABYTE)

    def free_bytes(self) -> int:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self._driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
        return free.value

    def _take(self, size: int) -> ctypes.c_uint64 | None:
        address = ctypes.c_uint64()
        return None if self._driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size)) else address

    @contextmanager
    def leaving(self, room: int) -> Iterator[None]:
        taken = [self._take(max(PAGE, self.free_bytes() - room - 16 * PAGE))]
        while self.free_bytes() > room and taken[-1] is not None:
            taken.append(self._take(PAGE))
        try:
            yield
        finally:
            for address in filter(None, taken):
                self._driver.cuMemFree_v2(address)


def answer(model: Any) -> bytes:
    batch = model.generate_batch([TOKENS, *([token] for token in range(23))], batch=24, max_tokens=4)
    ids = [generation["token_ids"] for generation in batch["generations"]]
    return repr(ids).encode() + model.logits(TOKENS[:600]).tobytes()


def clip(model: Any) -> bytes:
    return bytes(model.sample(**CLIP)["video"].tobytes())


def squeeze(gpu: Gpu, work: Callable[[], Any], step: int) -> Any:
    """Gives `work` more and more room until it succeeds. Every failure must be a shortage, with advice."""
    failures: Counter[str] = Counter()
    for room in range(0, 5000 * MEGABYTE, step):
        try:
            with gpu.leaving(room):
                result = work()
        except halfbyte.Error as error:
            if not re.match(r"out of GPU memory|.* rows need ", str(error)):
                raise
            failures[re.sub(r"[\d.]+ [kMG]?B", "N", str(error))] += 1
            continue
        for message, count in failures.items():
            print(f"  {count} x {message}")
        assert failures, "it never ran out"
        return result
    raise AssertionError(f"it never fitted: {failures}")


def check_recovery(gpu: Gpu, load: Callable[[], Any], job: Job, step: int) -> None:
    """Runs before anything else has, so that kernels and cuBLASLt are first loaded on a full GPU."""
    model = squeeze(gpu, load, 8 * step) if job is answer else load()
    after_failures = squeeze(gpu, lambda: job(model), step)
    assert after_failures == job(model) == job(load()), "the results differ"


def check_leaks(gpu: Gpu, call: Callable[[], object], calls: int) -> None:
    def used() -> tuple[int, int, int]:
        gc.collect()
        descriptors, threads = (len(list(Path("/proc/self", name).iterdir())) for name in ("fd", "task"))
        return -gpu.free_bytes(), descriptors, threads

    call()
    before = used()
    for _ in range(calls):
        call()
    assert used() == before, f"{calls} calls took the GPU's bytes, descriptors and threads from {before} to {used()}"


def check_threads(load: Callable[[], Any]) -> None:
    """More models than streams, whose GEMMs at these numbers of rows wait across blocks."""

    def run(_: int) -> bytes:
        model = load()
        prompts = [TOKENS[:count] for count in range(20, 212, 8)]
        batch = model.generate_batch(prompts, batch=24, max_tokens=40)
        return hashlib.sha256(repr([answer["token_ids"] for answer in batch["generations"]]).encode()).digest()

    with ThreadPoolExecutor(7) as pool:
        assert set(pool.map(run, range(14))) == {run(0)}, "threads got different answers"


def check_command(gpu: Gpu, model: Path) -> None:
    """With no room even for CUDA itself."""
    with gpu.leaving(50 * MEGABYTE):
        words = [sys.executable, "-m", "halfbyte", "bench", str(model), "--device", "cuda"]
        run = subprocess.run(words, capture_output=True, text=True, check=False)
    print(f"  {run.stderr.strip()}")
    assert run.returncode == 2
    assert "out of GPU memory" in run.stderr


def main() -> int:
    gpu, failed = Gpu(), False
    with tempfile.TemporaryDirectory() as folder:
        for preset in ("llama-500m", "h3-tiny"):
            _cli.main(["synth", preset, "--layers", "2", "-o", str(Path(folder, preset))])

        def loader(preset: str) -> Callable[[], Any]:
            return lambda: halfbyte.load(Path(folder, preset), device="cuda", threads=2)

        language, denoiser = loader("llama-500m"), loader("h3-tiny")

        def check_repeated(load: Callable[[], Any], job: Callable[[Any], object]) -> None:
            model = load()
            check_leaks(gpu, lambda: job(model), 1000)
            check_leaks(gpu, lambda: job(load()), 10)

        checks = {
            "a language model recovers": lambda: check_recovery(gpu, language, answer, 2 * PAGE),
            "a denoiser recovers": lambda: check_recovery(gpu, denoiser, clip, 4 * PAGE),
            "the command explains": lambda: check_command(gpu, Path(folder, "llama-500m")),
            "generating keeps nothing": lambda: check_repeated(
                language, lambda model: model.generate([1], max_tokens=4)
            ),
            "sampling keeps nothing": lambda: check_repeated(
                denoiser, lambda model: model.sample(width=32, height=32, frames=5, steps=1, text_tokens=1)
            ),
            "models in threads agree": lambda: check_threads(language),
        }
        for name, check in checks.items():
            try:
                check()
                print(f"ok: {name}", flush=True)
            except (AssertionError, halfbyte.Error) as error:
                print(f"FAILED: {name}: {error}", flush=True)
                failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
