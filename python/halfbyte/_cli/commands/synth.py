"""Write a checkpoint with a real model's names and sizes and random weights.

Use it to try a machine's speed and memory before a download. Its output means nothing, and only H3's pipeline has a
tokenizer.
"""

import argparse

from halfbyte import _core
from halfbyte._cli import console, flags, signals


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("preset", metavar="PRESET", help=", ".join(_core.synth_presets()))
    about = "a new folder; for H3's denoisers and LoRAs, a .safetensors file"
    parser.add_argument("-o", "--output", required=True, metavar="PATH", help=about)
    parser.add_argument("--layers", type=flags.integer(1), default=0, metavar="N", help="keep only the first N layers")
    parser.add_argument("--experts", type=flags.integer(1), default=0, metavar="N", help="keep only N routed experts")
    parser.add_argument("--to", choices=_core.TARGETS, default="nvfp4", help="default: nvfp4")
    flags.add_seed(parser, "of the weights")
    flags.add_option(parser, "threads")


def run(args: argparse.Namespace) -> int:
    with signals.unwinding_on_sigterm(), console.progress("writing") as progress:
        settings = flags.given(args, "layers", "experts", "to", "seed", "threads")
        report = _core.synth(args.preset, args.output, **settings, progress=progress)
    if args.json:
        console.print_json(report)
    else:
        size = _core.format_bytes(report["bytes"])
        print(f"{report['output']}: {report['weights']:,} random weights in {report['tensors']} tensors, {size}")
    return 0
