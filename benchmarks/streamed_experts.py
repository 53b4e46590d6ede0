"""A model whose routed experts stream under a memory limit, beside the same model with all of them resident."""

import argparse
import time
from pathlib import Path

import numpy as np
from common import synthesize

import halfbyte


def own_memory_bytes() -> int:
    """Of the process now, without mapped files, whose pages belong to the system's cache."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["RssAnon"].split()[0]) * 1024


def measure(model: halfbyte.LanguageModel, args: argparse.Namespace) -> None:
    runs, total = [], 0
    for prompt in np.random.default_rng(0).integers(30_000, size=(1 + args.repeats, args.prompt_tokens)).tolist():
        start = time.perf_counter()
        before, total = total, model.generate(prompt, max_tokens=1, temperature=0)["run"].get("streamed_bytes", 0)
        runs.append((time.perf_counter() - start, total - before))
    taken, streamed = sorted(runs[1:])[args.repeats // 2]
    report = model.bench(prompt_tokens=16, new_tokens=args.new_tokens, repeats=1)
    print(
        f"  {report['weight_bytes'] / 1e9:5.1f} GB;"
        f" first prompt {runs[0][0]:.2f} s, then {taken:.3f} s,"
        f" {streamed / 1e9:5.1f} GB streamed at {streamed / taken / 1e9:4.1f} GB/s;"
        f" decode {report['decode_tokens_per_second']:6.1f} tokens/s;"
        f" host {own_memory_bytes() / 1e9:.2f} GB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the checkpoint, of 22 GB")
    parser.add_argument("--preset", default="qwen-35b-a3b")
    parser.add_argument("--layers", type=int, help="fewer than the preset has")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--max-memory", default="6G")
    parser.add_argument("--prompt-tokens", type=int, default=4096)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    flags = ("--layers", args.layers) if args.layers else ()
    path = synthesize(args.preset, args.folder / f"{args.preset}-{args.layers or 'all'}", *flags)
    sample = list(range(200))
    logits = []
    for name, limit in {"streamed": args.max_memory, "resident": None}.items():
        start = time.perf_counter()
        model = halfbyte.load(path, device=args.device, max_memory=limit)
        print(f"{name}: loaded in {time.perf_counter() - start:.1f} s")
        measure(model, args)
        logits.append(model.logits(sample)[-1].copy())
        del model
    if not np.array_equal(*logits):
        raise SystemExit("the streamed model's logits are not the resident one's")


if __name__ == "__main__":
    main()
