"""Measure a language model's speed and memory on this machine.

Runs a prompt of random tokens and then decodes greedily, so it needs no tokenizer.
"""

import argparse

from halfbyte._cli import console, flags
from halfbyte._core import MOST_DRAFTS, format_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_integer(parser, "--prompt-tokens", "P", "to prefill", 512)
    flags.add_integer(parser, "--new-tokens", "N", "to decode", 128)
    flags.add_integer(parser, "--repeats", "R", "passes, for a median", 3)
    flags.add_integer(parser, "--batch", "B", "sequences decoded together", 1)
    flags.add_integer(parser, "--drafts", "N", "guessed tokens that every step verifies", 0, least=0, most=MOST_DRAFTS)
    flags.add_options(parser, "language", "memory")


def run(args: argparse.Namespace) -> int:
    model = flags.language_model(flags.model_path(args), flags.load_options(args))
    with console.progress("measuring") as progress:
        sizes = flags.given(args, "prompt_tokens", "new_tokens", "repeats", "batch", "drafts")
        report = model.bench(**sizes, progress=progress)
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
    print(f"step     {1000 * report['step_seconds']:.2f} ms" + (f" with {args.drafts} drafts" if args.drafts else ""))
    print(f"load     {report['load_seconds']:.2f} s for a checkpoint of {size['checkpoint']}")
    print(f"memory   weights {size['weight']}, cache {size['cache']}, scratch {size['scratch']}")
    print(f"host     {size['peak_resident']} resident at the peak")
    return 0
