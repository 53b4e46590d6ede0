"""Run a case and write its intermediate tensors.

CASE is a folder with a case.json. The defaults are the exact ones: cpu, f32 and w4a16.
"""

import argparse
from functools import cache
from pathlib import Path

from halfbyte import _core
from halfbyte._cli import console, flags
from halfbyte._video.tokens import PromptTokenizer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("case", metavar="CASE", help="a folder with case.json and inputs.safetensors")
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the .safetensors file to write")
    flags.add_options(parser, "checkpoint", "video", "language", "memory")


@cache
def _tokenizer(folder: str) -> PromptTokenizer:
    return PromptTokenizer(Path(folder))


def _tokenize(folder: str, text: str) -> list[int]:
    return _tokenizer(folder)(text)


def run(args: argparse.Namespace) -> int:
    with console.progress("tracing") as progress:
        report = _core.trace(args.case, args.output, flags.load_options(args), progress, _tokenize)
    console.note_run(report["run"])
    if args.json:
        console.print_json(report)
    else:
        print(f"wrote {len(report['stages'])} stage{'s' * (len(report['stages']) != 1)} to {args.output}")
    return 0
