"""Measures the README's headline figures, by running the other scripts here in turn.

Each part is a process of its own, so one that fails does not stop the rest; the exit status is then 1. The synthetic
checkpoints that the parts need are written to FOLDER all at once, and a later run reuses them.
"""

import argparse
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

from common import synthesize

# Each one's name in FOLDER, with the preset and flags of `synth`.
CHECKPOINTS = {
    "block.safetensors": ["h3", "--layers", "1"],
    "pipeline": ["h3-pipeline"],
    "paro-mxfp4": ["qwen-27b", "--to", "paro-mxfp4"],
}
DENOISER = "{folder}/pipeline/diffusion_models/denoiser.safetensors"


@dataclass(frozen=True)
class Part:
    about: str
    command: str
    checkpoint: str | None = None


# The first three run while the checkpoints are written. Their kernels are long, so a busy host does not slow them.
GPU_PARTS = {
    "attention": Part(
        "H3's attention in each mode, beside cuDNN and FlashAttention-2", "gpu_attention.py --rows 37810"
    ),
    "h3-linears": Part("an H3 block's linear layers, beside cuBLAS", "gpu_linear.py --rounds 1"),
    "sparse": Part(
        "Sol and VSA, beside comfy-kitchen", "gpu_sparse_attention.py --thousands 38 --kernels best --modes int8-fp8"
    ),
    "block": Part(
        "one H3 block, dense and with Sol, beside PyTorch",
        "gpu_h3_block.py {folder}/block.safetensors --rows 37810",
        "block.safetensors",
    ),
    "step": Part(
        "an H3 step with 8-bit attention and its memory, resident and streamed",
        f"h3_sampling.py {DENOISER} --attention int8-fp8 --parts memory stream",
        "pipeline",
    ),
    "exact-step": Part("an H3 step with exact attention", f"h3_sampling.py {DENOISER} --parts memory", "pipeline"),
    "clip": Part("the rest of a clip, from prompt to frames and sound", "h3_video.py {folder}/pipeline", "pipeline"),
    "training": Part(
        "training one H3 block, beside PyTorch",
        "gpu_h3_train.py {folder}/block.safetensors --rows 37810 --seconds 1.5",
        "block.safetensors",
    ),
    "qwen": Part("prefill and decode of a 27B Qwen", "gpu_qwen.py {folder} --formats paro-mxfp4", "paro-mxfp4"),
    "linears": Part("a language model's linear layers, beside cuBLAS", "gpu_decode.py --formats nvfp4"),
    "deepseek": Part(
        "DeepSeek-V4-Pro's sparse attention layer, beside transformers",
        "gpu_deepseek.py --layers csa --recipes wide e4m3-token",
    ),
}
CPU_PARTS = {
    "cpu": Part("a Llama beside llama.cpp", "cpu_llm.py --rounds 3 --new-tokens 32 --folder {folder}/llama"),
    "quality": Part("what FP4 costs SmolLM2-135M-Instruct", "quality.py --recipes wide int8-block"),
}
PARTS = GPU_PARTS | CPU_PARTS


def parse_arguments() -> argparse.Namespace:
    listing = "parts:\n" + "\n".join(f"  {name:12}{part.about}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=listing, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", metavar="FOLDER", type=Path, help="the GPU's parts need 55 GB in it")
    parser.add_argument(
        "--parts", nargs="+", choices=PARTS, default=GPU_PARTS, metavar="PART", help="default: all that use a GPU"
    )
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="after which a part is stopped")
    return parser.parse_args()


def make_checkpoint(folder: Path, name: str) -> None:
    preset, *flags = CHECKPOINTS[name]
    synthesize(preset, folder / name, *flags)


def run_part(part: Part, args: argparse.Namespace) -> str | None:
    """Returns why it failed, if it did."""
    script, *words = (word.format(folder=args.folder) for word in part.command.split())
    print(f"python benchmarks/{script} {shlex.join(words)}", flush=True)
    command = [sys.executable, "-u", Path(__file__).with_name(script), *words]
    try:
        status = subprocess.run(command, timeout=args.timeout).returncode
    except subprocess.TimeoutExpired:
        return f"stopped after {args.timeout:g} s"
    return f"exit status {status}" if status else None


def main() -> int:
    args = parse_arguments()
    parts = {name: part for name, part in PARTS.items() if name in args.parts}
    start = time.monotonic()
    failures = {}
    with ThreadPoolExecutor() as pool:
        needed = {part.checkpoint for part in parts.values() if part.checkpoint}
        making = {name: pool.submit(make_checkpoint, args.folder, name) for name in needed}
        for name, part in parts.items():
            if part.checkpoint:
                wait(making.values())  # for all of them, since these parts' times depend on the host
            print(f"\n== {name}, {time.monotonic() - start:.0f} s in: {part.about}", flush=True)
            if failure := (part.checkpoint and making[part.checkpoint].exception()) or run_part(part, args):
                failures[name] = failure
    print(f"\n== {len(parts) - len(failures)} of {len(parts)} parts passed in {time.monotonic() - start:.0f} s")
    for name, failure in failures.items():
        print(f"{name} failed: {failure}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
