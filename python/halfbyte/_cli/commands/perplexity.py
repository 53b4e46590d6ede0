"""Measure how well a language model predicts a text, and how far it is from a reference model."""

import argparse
from pathlib import Path

from halfbyte import _core, _hub
from halfbyte._cli import console, flags
from halfbyte._text import read_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument("--text", required=True, type=Path, metavar="FILE", help="a UTF-8 text")
    parser.add_argument("--reference", metavar="MODEL", help="usually the unquantised model; it runs in w4a16")
    flags.add_integer(parser, "--context", "N", "tokens in a window; default: 2048")
    flags.add_integer(parser, "--max-tokens", "N", "score only the first N tokens")
    flags.add_options(parser, "language", "memory")


def run(args: argparse.Namespace) -> int:
    text = read_text(args.text)
    if not text.strip():
        raise _core.Error(f"{args.text} holds no text")
    path = flags.model_path(args)
    reference_path = None if args.reference is None else _hub.resolve(args.reference)
    model = flags.language_model(path, flags.load_options(args))
    exact = _core.LoadOptions(**flags.given(args, "device", "dtype", "kernels", "threads"), precision="w4a16")
    reference = None if reference_path is None else flags.language_model(reference_path, exact)
    with console.progress("scoring") as progress:
        report = model.perplexity(
            text, reference=reference, context=args.context, max_tokens=args.max_tokens, progress=progress
        )
    console.note_run(report["run"])
    if args.json:
        console.print_json(report)
        return 0
    print(f"perplexity  {report['perplexity']:.4f} over {report['tokens']} tokens, in windows of {report['context']}")
    if reference:
        print(f"reference   {report['reference_perplexity']:.4f}")
        print(f"KL          {report['kl']:.5f} nats a token")
        print(f"same pick   {report['top_token_agreement']:.1%} of tokens")
    return 0
