"""Measure a language model's speed and memory on this machine.

Runs a prompt of random tokens and then decodes greedily, so it needs no tokenizer.
"""

import argparse

from halfbyte._cli import console, flags
from halfbyte._core import format_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    count = flags.integer(1)
    parser.add_argument("--prompt-tokens", type=count, default=512, metavar="P", help="to prefill; default: 512")
    parser.add_argument("--new-tokens", type=count, default=128, metavar="N", help="to decode; default: 128")
    parser.add_argument("--repeats", type=count, default=3, metavar="R", help="passes, for a median; default: 3")
    parser.add_argument("--batch", type=count, default=1, metavar="B", help="sequences decoded together; default: 1")
    flags.add_options(parser, "language", "memory")


def run(args: argparse.Namespace) -> int:
    model = flags.language_model(flags.model_path(args), flags.load_options(args))
    with console.progress("measuring") as progress:
        report = model.bench(**flags.given(args, "prompt_tokens", "new_tokens", "repeats", "batch"), progress=progress)
    console.note_run(report["run"])
    if args.json:
        console.print_json(report)
        return 0
    size = {
        name.removesuffix("_bytes"): format_bytes(count) for name, count in report.items() if name.endswith("_bytes")
    }
    each = f" in each of {args.batch} sequences" if args.batch > 1 else ""
    print(f"prefill  {report['prefill_tokens_per_second']:.1f} tokens/s over {report['prompt_tokens']} tokens{each}")
    print(f"decode   {report['decode_tokens_per_second']:.1f} tokens/s over {report['new_tokens']} tokens{each}")
    print(f"load     {report['load_seconds']:.2f} s for a checkpoint of {size['checkpoint']}")
    print(f"memory   weights {size['weight']}, cache {size['cache']}, scratch {size['scratch']}")
    print(f"host     {size['peak_resident']} resident at the peak")
    return 0
