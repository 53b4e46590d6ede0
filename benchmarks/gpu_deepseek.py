"""One whole attention block of DeepSeek-V4-Pro on the GPU, beside transformers' layer.

The block is full NVFP4 with wo_a in bf16. Each result is compared with transformers' before it is timed.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from checks import relative_error, require
from deepseek_layer import PRO, RATIOS, Peer, write_layer
from gpu_common import normal, print_gpu, replay_us, sustained_ms
from torch.profiler import ProfilerActivity, profile

from halfbyte import _core
from halfbyte_testing import DeepseekAttention

PROMPTS = (4096, 8192)
CONTEXTS = (8192, 65536)
CHUNK = 4096
STEPS = 4  # of decoding, so that one closes a block of CSA
COPIES = 2  # each has five times as many bytes as the L2 cache
BATCH = 64

# The most that a recipe may differ from transformers' bf16. In CSA, rounding also changes some choices of rows.
BOUNDS = {"wide": 0.12, "int8-hadamard": 0.2, "e4m3-token": 0.3}

Results = dict[tuple[str, int], tuple[torch.Tensor, float]]


def run_peer(peer: Peer, x: torch.Tensor) -> Results:
    """Its dense mask needs tens of GB, so it takes long prompts in chunks."""
    peer.feed(x[:CHUNK])
    peer.cache = None
    results: Results = {}
    outputs, total, done = [], 0.0, 0
    for end in sorted({*PROMPTS, *CONTEXTS}):
        for chunk in x[done:end].split(CHUNK if end in PROMPTS else CHUNK // 4):
            y, ms = peer.feed(chunk)
            outputs.append(y)
            total += ms
        done = end
        if end in PROMPTS:
            results["prefill", end] = torch.cat(outputs), total
        if end in CONTEXTS:
            steps = [peer.feed(row) for row in x[end : end + STEPS].split(1)]
            results["decode", end] = torch.cat([y for y, _ in steps]), statistics.median(ms for _, ms in steps)
            done += STEPS
    return results


class Block:
    """halfbyte's layer, with room for `capacity` positions."""

    def __init__(self, folder: Path, recipe: str, fp8_cache: bool, capacity: int, copies: int, sequences: int = 1):
        numbers = {"precision": "w4a16"} if recipe == "wide" else {"recipe": recipe}
        choices = _core.LoadOptions(device="cuda", dtype="bf16", **numbers)
        self.layer = DeepseekAttention(str(folder), choices, fp8_cache, copies, sequences, capacity)
        self.copies = copies
        self.positions = torch.arange(capacity, dtype=torch.int32)
        self.sequences = torch.arange(sequences, dtype=torch.int32)
        self.places = self.sequences[:, None].repeat(1, max(PROMPTS))

    def feed(self, x: torch.Tensor, begin: int, copy: int = 0, sequence: int = 0) -> object:
        places = self.places[sequence, : len(x)], self.positions[begin : begin + len(x)]
        return self.layer.forward(copy, x, *places, True)

    def fill(self, x: torch.Tensor) -> None:
        for copy in range(self.copies):
            for sequence in range(len(self.sequences)):
                for index, chunk in enumerate(x.split(CHUNK)):
                    self.feed(chunk, index * CHUNK, copy, sequence)

    def record(self, x: torch.Tensor, context: int) -> Callable[[], None]:
        """`STEPS` steps of all sequences, through each copy in turn."""
        self.inputs = x, self.positions[context : context + STEPS, None].repeat(1, len(self.sequences))
        return self.layer.record(x, self.sequences, self.inputs[1])


def print_profile(work: Callable[[], object], repeats: int) -> None:
    """Kernels start early and wait, so each is charged the time from the end of the one before to its own end."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(4):
            work()
        torch.cuda.synchronize()
    events = sorted((e.time_range.end, e.name) for e in trace.events() if e.device_type.name == "CUDA")
    count = len(events) // (4 * repeats)
    last = events[-repeats * count - 1 :]
    stages: list[list] = []
    for index in range(count):
        name = last[index + 1][1].replace("(anonymous namespace)", "").split("(")[0].split("<")[0].split("::")[-1]
        us = statistics.median(last[i + 1][0] - last[i][0] for i in range(index, repeats * count, count))
        if not stages or stages[-1][0] != name:
            stages.append([name, 0.0])
        stages[-1][1] += us
    print("      " + ", ".join(f"{name[:24]} {us:.1f}" for name, us in stages) + " (us)")


def measure(folder: Path, x: torch.Tensor, recipe: str, peer: Results, args: argparse.Namespace) -> None:
    def report(row: tuple[str, int], y: torch.Tensor, time_ms: Callable[[], float]) -> None:
        error = relative_error(y, peer[row][0])
        require(error, BOUNDS[recipe], f"{row} in {recipe}")
        ms, peer_ms = time_ms(), peer[row][1]
        ratio = f"{peer_ms / ms:5.1f}x of {peer_ms:.2f} ms"
        print(f"  {row[0]:8}{row[1]:6} {recipe:14}{ms:8.4f} ms  {ratio}, error {error:.2%}")

    block = Block(folder, recipe, args.fp8_cache, max(PROMPTS), copies=1)
    for rows in PROMPTS:
        prefill = partial(block.feed, x[:rows], 0)
        report(("prefill", rows), torch.from_dlpack(prefill()), partial(sustained_ms, prefill, args.seconds))
        if args.profile:
            print_profile(prefill, 1)
    for context in CONTEXTS:
        block = Block(folder, recipe, args.fp8_cache, context + 256, COPIES)
        block.fill(x[:context])
        y = torch.cat([torch.from_dlpack(block.feed(x[p : p + 1], p)) for p in range(context, context + STEPS)])
        replay = block.record(x[:1], context)
        report(("decode", context), y, partial(step_ms, replay, COPIES))
        if args.profile:
            print_profile(replay, STEPS * COPIES)


def step_ms(replay: Callable[[], None], copies: int) -> float:
    return replay_us(replay) / (1e3 * STEPS * copies)


def measure_batch(folder: Path, x: torch.Tensor, recipe: str, args: argparse.Namespace) -> None:
    context = min(CONTEXTS)
    block = Block(folder, recipe, args.fp8_cache, context + 256, copies=1, sequences=BATCH)
    block.fill(x[:context])
    replay = block.record(x[:BATCH], context)
    print(f"  decode  {context:6} {recipe:14}{step_ms(replay, 1):8.4f} ms  for {BATCH} sequences")
    if args.profile:
        print_profile(replay, STEPS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", choices=RATIOS, default=list(RATIOS))
    parser.add_argument("--recipes", nargs="+", choices=BOUNDS, default=list(BOUNDS), help="wide is w4a16")
    parser.add_argument("--fp8-cache", action="store_true")
    parser.add_argument("--batch", action="store_true", help=f"also decode {BATCH} sequences at once")
    parser.add_argument("--profile", action="store_true", help="print each kernel's time")
    parser.add_argument("--seconds", type=float, default=1, help="for each prefill")
    args = parser.parse_args()
    print_gpu()
    torch.set_default_device("cuda")
    torch.manual_seed(0)
    x = normal(max(CONTEXTS) + STEPS, PRO["hidden_size"])
    for kind in args.layers:
        print(kind.upper())
        with tempfile.TemporaryDirectory() as name:
            peer = run_peer(Peer(kind, write_layer(Path(name), kind)), x)
            torch.cuda.empty_cache()
            for recipe in args.recipes:
                measure(Path(name), x, recipe, peer, args)
                if args.batch:
                    measure_batch(Path(name), x, recipe, args)


if __name__ == "__main__":
    main()
