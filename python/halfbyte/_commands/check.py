"""Hold the fast path against the float32 reference, stage by stage, on this checkpoint and this machine.

Only the layers asked for are read or fetched, so a folder may lack the other shards. Exits with 1 on a divergence.
"""

import argparse
import re

from halfbyte import _console, _core, _flags, _html, _hub, _verdict


def _layer_range(text: str) -> range:
    found = re.fullmatch(r"(\d{1,6})(?:-(\d{1,6}))?", text)
    layers = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
    if not layers:
        raise argparse.ArgumentTypeError(f"expected a layer, or a first and a last such as 0-3, not {text}")
    return layers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _flags.add_model(parser)
    parser.add_argument("--layers", type=_layer_range, metavar="A[-B]", help="default: all that MODEL holds")
    parser.add_argument("--rows", type=_flags.integer(1, 2**20), metavar="N", help="of random input; default: 160")
    _html.add_flag(parser)
    _flags.add_h3(parser, streams=False)
    _flags.add_compute(parser)


def run(args: argparse.Namespace) -> int:
    _html.check_target(args.html)
    first, last = (args.layers[0], args.layers[-1]) if args.layers else (None, None)
    model = _hub.resolve(args.model, args.revision, args.layers)
    with _console.progress("checking") as progress:
        report = _core.check(str(model), _flags.choices(args), first, last, args.rows, progress)
    _console.note_run(report["run"])
    return _verdict.conclude(args, report)
