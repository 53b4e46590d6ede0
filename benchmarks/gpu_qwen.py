"""Qwen3.8-27B as a whole, on synthetic weights: prefill, decode, batches, and what the rotations cost.

The same model in plain MXFP4 with e4m3-token is the peer. `nvfp4-fp8` has its attention and delta nets in FP8, as
published NVFP4 files do, and runs in the default precision. `--profile` adds each kernel's share of both phases.
"""

import argparse
import json
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np
from common import run_command, synthesize

import halfbyte

PROMPT_TOKENS = 2048
NEW_TOKENS = 64
PROFILED_STEPS = 8


def prompt(length: int) -> list[int]:
    return np.random.default_rng(0).integers(200_000, size=length).tolist()


def kernels_of(work: Callable[[], object]) -> list[tuple[str, float]]:
    """Each kernel with the time from the end of the one before to its own, in µs: kernels start early and overlap."""
    from torch import profiler

    with profiler.profile(activities=[profiler.ProfilerActivity.CUDA]) as run:
        work()
    events = sorted((e for e in run.events() if e.device_type.name == "CUDA"), key=lambda e: e.time_range.end)
    starts = [events[0].time_range.start, *(event.time_range.end for event in events)]
    names = (re.sub(r"^void |halfbyte::|kernels::|sm[89]0::|\(anonymous namespace\)::", "", e.name) for e in events)
    return [
        (name.split("(")[0][:70], e.time_range.end - at) for name, e, at in zip(names, events, starts, strict=False)
    ]


def print_shares(title: str, kernels: list[tuple[str, float]], repeats: int = 1) -> None:
    times: Counter[str] = Counter()
    for name, us in kernels:
        times[name] += us / repeats
    calls = Counter(name for name, _ in kernels)
    print(f"\n{title}: {times.total() / 1e3:.3f} ms")
    for name, us in times.most_common():
        print(f"{us / 1e3:9.3f} ms {calls[name] / repeats:6.0f} x {us * repeats / calls[name]:8.1f} µs  {name}")


def profile(model: halfbyte.LanguageModel) -> None:
    kernels = kernels_of(lambda: model.generate(prompt(PROMPT_TOKENS), max_tokens=PROFILED_STEPS + 4, drafts=0))
    first = next(i for i, (name, _) in enumerate(kernels) if "RopeTable" in name)
    ends = [i + 1 for i, (name, _) in enumerate(kernels) if name == "finish_choices"]
    print_shares("prefill", kernels[first + 1 : ends[0]])
    print_shares("decode step", kernels[ends[-1 - PROFILED_STEPS] : ends[-1]], PROFILED_STEPS)
    print("A step's first kernel, RopeTable, is charged with the graph's launch, which the profiler slows.")


def with_fp8_mixers(path: Path) -> Path:
    if path.exists():
        return path
    import torch
    from safetensors.torch import load_file, save_file

    synthesize("qwen-27b", path, "--to", "nvfp4")
    codes = (100 * torch.randn(2**26)).clamp(-448, 448).to(torch.float8_e4m3fn)
    places = {}
    for shard in sorted(path.glob("*.safetensors")):
        tensors = {}
        for name, tensor in load_file(shard).items():
            if "_attn." in name and tensor.dtype == torch.uint8:
                rows, cols = len(tensor), 2 * tensor.shape[1]
                tensors[name] = codes[: rows * cols].view(rows, cols).clone()
                tensors[f"{name}_scale"] = torch.tensor(0.01 / cols**0.5)
            elif "_attn." not in name or ".weight_scale" not in name:
                tensors[name] = tensor
        save_file(tensors, shard.with_suffix(".new"))
        shard.with_suffix(".new").replace(shard)
        places |= dict.fromkeys(tensors, shard.name)
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return path


def measure(folder: Path, format: str, args: argparse.Namespace) -> float:
    """Prints the rates, and returns the seconds of a decode step."""
    is_mixed = format == "nvfp4-fp8"
    path = with_fp8_mixers(folder / format) if is_mixed else synthesize("qwen-27b", folder / format, "--to", format)
    if not args.no_check:
        run_command("check", path, "--layers", "2-3", "--rows", 70, "--device", "cuda", "--recipe", "e4m3-token")
    model = halfbyte.load(path, device="cuda", recipe=None if is_mixed else "e4m3-token")
    one = model.bench(prompt_tokens=PROMPT_TOKENS, new_tokens=NEW_TOKENS)
    prefill, decode = one["prefill_tokens_per_second"], one["decode_tokens_per_second"]
    print(f"{format}: prefill {prefill:,.0f} tokens/s, decode {decode:.1f} tokens/s, load {one['load_seconds']:.1f} s")
    print(f"{format}: {one['weight_bytes'] / 1e9:.2f} GB of weights on the GPU")
    for batch in args.batches:
        report = model.bench(prompt_tokens=256, new_tokens=16, repeats=1, batch=batch)
        print(f"{format}: {batch} sequences decode {report['decode_tokens_per_second']:,.0f} tokens/s", flush=True)
    if format in args.profile:
        profile(model)
    return 1 / decode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the models are kept, 18 GB each")
    parser.add_argument("--formats", nargs="+", default=["paro-mxfp4", "mxfp4", "nvfp4-fp8"])
    parser.add_argument("--batches", nargs="*", type=int, default=[4, 16])
    parser.add_argument("--profile", nargs="*", default=[], metavar="FORMAT", help="needs torch")
    parser.add_argument("--no-check", action="store_true", help="skip comparing two layers with the reference")
    args = parser.parse_args()
    steps = {format: measure(args.folder, format, args) for format in args.formats}
    if {"paro-mxfp4", "mxfp4"} <= steps.keys():
        print(f"rotations: {1 - steps['mxfp4'] / steps['paro-mxfp4']:.1%} of a decode step")


if __name__ == "__main__":
    main()
