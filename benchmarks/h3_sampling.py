"""Whole H3 sampling runs: fusions, peak memory, streaming, the cost of a LoRA, and one block against PyTorch.

    halfbyte synth h3 -o h3.safetensors && halfbyte synth h3-lora -o lora.safetensors
    python benchmarks/h3_sampling.py h3.safetensors --lora lora.safetensors

One resident model serves every part but `block`, and parts share their runs: six runs of three steps in all.
Exits 1 if bits differ or the block is out of bounds. Times and sizes are printed and not judged.
"""

import argparse
import statistics
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

import halfbyte

PARTS = ("memory", "fusions", "lora", "stream", "block")
FUSIONS = ("modulate_fusion", "swiglu_fusion", "lora_producer_fusion")
BLOCK_BOUND = 1e-2
LAST_ROWS = 256
Run = dict[str, Any]


def parse(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--lora", help="needed by the part `lora`")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    for name, default in {"width": 1344, "height": 768, "frames": 124, "long-frames": 345, "steps": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--max-memory", default="8G", help="for the part `stream`")
    parser.add_argument("--device", default="cuda")
    for flag in ("--precision", "--attention", "--kernels"):
        parser.add_argument(flag, help="as for `halfbyte sample`")
    args = parser.parse_args(words)
    if "lora" in args.parts and not args.lora:
        parser.error("the part `lora` needs --lora")
    return args


def say(label: str, text: str) -> None:
    print(f"{label:<22}{text}", flush=True)


def step_seconds(run: Run) -> float:
    """The median, which leaves out a first step that loads kernels."""
    return float(statistics.median(run["step_seconds"]))


def slowdown(run: Run, base: Run) -> str:
    return f"{step_seconds(run):.3f} s a step ({100 * (step_seconds(run) / step_seconds(base) - 1):+.1f}%)"


def memory(run: Run) -> str:
    plan = run["plan"]
    return (
        f"peak {run['peak_bytes'] / 1e9:.2f} GB, planned {plan['total_bytes'] / 1e9:.2f} GB, "
        f"{plan['resident_blocks']} of {plan['blocks']} blocks resident"
    )


class Sampling:
    """The parts that sample. Each returns whether its results were right."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        how = {name: getattr(args, name) for name in ("device", "precision", "attention", "kernels")}
        self.model = halfbyte.load(args.model, dtype="bf16", **how)
        if args.lora:
            self.model.load_lora(args.lora, name="lora")
        self.run = cache(self._run)

    def _run(self, *, lora: bool = False, without: str | None = None, max_memory: str | None = None) -> Run:
        self.model.set_loras({"lora": 1} if lora else {})
        self.model.set_max_memory(max_memory)
        for name in FUSIONS:
            self.model.set_fusion(name, name != without)
        clip = {name: getattr(self.args, name) for name in ("width", "height", "frames", "steps")}
        return dict(self.model.sample(**clip, seed=440420, text_tokens=100))

    def compare(self, label: str, run: Run, base: Run) -> bool:
        equal = all(
            np.array_equal(run[name].view(np.uint32), base[name].view(np.uint32)) for name in ("video", "audio")
        )
        say(label, f"{'bit-equal' if equal else 'DIFFERENT'}, {slowdown(run, base)}, {memory(run)}")
        return equal

    def fusion(self, name: str, **how: bool) -> bool:
        fused, unfused = self.run(**how), self.run(**how, without=name)
        if name not in fused["run"]["used"] or name in unfused["run"]["used"]:
            say(name, "DID NOT APPLY")
            return False
        return self.compare(f"no {name.removesuffix('_fusion')}", unfused, fused)

    def memory(self) -> bool:
        base = self.run()
        run = base["run"]
        say(
            run.get("card", run["device"]),
            f"{run['precision']}, {run['attention']} attention: {', '.join(run['used'])}",
        )
        steps = ", ".join(f"{seconds:.3f}" for seconds in base["step_seconds"])
        say(
            f"{base['rows']:,} rows",
            f"steps of {steps} s after {base['setup_seconds']:.1f} s of loading, {memory(base)}",
        )
        return True

    def fusions(self) -> bool:
        return all([self.fusion("modulate_fusion"), self.fusion("swiglu_fusion")])

    def lora(self) -> bool:
        base, adapted = self.run(), self.run(lora=True)
        say(f"LoRA of rank {adapted['loras'][0]['groups'][0]['rank']}", f"{slowdown(adapted, base)}, {memory(adapted)}")
        return self.fusion("lora_producer_fusion", lora=True) and not np.array_equal(base["video"], adapted["video"])

    def stream(self) -> bool:
        base = self.run()
        return self.compare(f"--max-memory {self.args.max_memory}", self.run(max_memory=self.args.max_memory), base)


def check_block(args: argparse.Namespace) -> bool:
    """Block 0 in w4a16 against PyTorch in bf16: all rows of the clip, and the last ones of a long clip."""
    import h3_torch
    import torch
    from checks import relative_error

    model = halfbyte.load(args.model, device=args.device, dtype="bf16", precision="w4a16", kernels=args.kernels)
    torch.manual_seed(0)
    errors = []
    for frames, count in ((args.frames, None), (args.long_frames, LAST_ROWS)):
        sequence = h3_torch.sequence(args.width, args.height, frames)
        rows = len(sequence["position_ids"])
        count = min(count or rows, rows)
        x = torch.randn(rows, model.info["hidden"], device=args.device, dtype=torch.bfloat16)
        ours = torch.from_dlpack(model.block(0, **sequence)(x))[-count:]
        theirs = h3_torch.Block(model, 0, **sequence, device=args.device).last_rows(x, count)
        errors.append(relative_error(ours, theirs))
        change = relative_error(theirs, x[-count:])
        say(
            f"block, {rows:,} rows",
            f"error {errors[-1]:.2e} in the last {count:,}; the block changes them by {change:.0%}",
        )
    return all(error <= BLOCK_BOUND for error in errors)


def main(words: Sequence[str] | None = None) -> int:
    args = parse(words)
    results = []
    # PyTorch comes last, so that its memory is not counted as ours.
    if sampling_parts := [part for part in PARTS if part in args.parts and part != "block"]:
        sampling = Sampling(args)
        results = [getattr(sampling, part)() for part in sampling_parts]
    if "block" in args.parts:
        results.append(check_block(args))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
