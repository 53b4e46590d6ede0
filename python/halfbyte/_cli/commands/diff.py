"""Find the first stage at which two runs part by more than rounding explains, and name the mistake.

A trace is a .safetensors file, or a folder of .pt or .npy files. With --model in place of B, each block of which A
holds stages is recomputed. --dtype, --precision, --recipe and --attention describe the run that made A, where its
trace does not. Exits with 1 on a divergence.
"""

import argparse

from halfbyte import _core, _hub, _traces
from halfbyte._cli import console, flags, html, verdict

_NEED_MODEL = ["revision", "layout", "qkv_order", "reference_input", "isolate", "rounding", "allow_missing"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("actual", metavar="A", help="the trace or captures to judge")
    parser.add_argument("expected", metavar="B", nargs="?", help="the trace to compare it with")
    parser.add_argument("--exact", action="store_true", help="flag the first unequal bit")
    html.add_flag(parser)
    group = parser.add_argument_group("against a model")
    group.add_argument("--model", metavar="MODEL", help="a folder, a .safetensors file or a Hugging Face Hub name")
    group.add_argument("--revision", help="the branch, tag or commit of a Hub model")
    group.add_argument("--reference-input", action="store_true", help="feed the MLP the captured norm2")
    group.add_argument("--isolate", action="store_true", help="feed every stage its captured inputs")
    group.add_argument("--rounding", choices=_core.ROUNDINGS, help="repeat that runtime's bf16 roundings")
    group.add_argument("--allow-missing", action="store_true", help="take a capture folder that lacks some files")
    flags.add_options(parser, "checkpoint", "video", "language")


def run(args: argparse.Namespace) -> int:
    if (args.expected is None) == (args.model is None):
        raise _core.Error("give either a second trace or --model")
    if args.model is None and (flag := next((name for name in _NEED_MODEL if getattr(args, name)), None)):
        raise _core.Error(f"{flags.flag_of(flag)} needs --model")
    html.check_target(args.html)
    actual = _traces.open(args.actual)
    if args.model is None:
        expected = _traces.open(args.expected)
        with console.progress("comparing") as progress:
            report = _core.diff_traces(actual, expected, flags.load_options(args), args.exact, progress)
        return verdict.conclude(args, report)
    model = _hub.resolve(args.model, args.revision)
    settings = flags.given(args, "reference_input", "isolate", "exact", "allow_missing", "rounding")
    with console.progress("recomputing") as progress:
        report = _core.diff_captures(actual, str(model), flags.load_options(args), **settings, progress=progress)
    return verdict.conclude(args, report)
