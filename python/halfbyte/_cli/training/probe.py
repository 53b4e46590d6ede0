"""`train --probe`."""

import argparse
from pathlib import Path

from halfbyte import _core, _hub
from halfbyte._cli import console, flags
from halfbyte._cli.console import figure, note
from halfbyte._video import parts


def run(args: argparse.Namespace) -> int:
    model = _hub.resolve(args.model, args.revision, None if args.block is None else range(args.block, args.block + 1))
    if parts.is_pipeline(args.model, model) or args.denoiser:
        model = Path(flags.find_parts(args, ["denoiser"], with_pictures=False).paths["denoiser"])
    with console.progress("probing") as progress:
        report = _core.probe_training(
            str(model), flags.load_options(args), args.output, args.block, args.seed or 0, progress
        )
    note("QKV order: {qkv_order} ({qkv_evidence})".format(**report["model"]))
    console.note_run(report["run"])
    if args.json:
        console.print_json(report)
    else:
        keys = (
            "loss",
            "adapter_grad_norm",
            "input_grad_norm",
            "adapter_grad_distance",
            "input_grad_distance",
            "seconds",
        )
        rows = [[number, *(figure(step[key], ".4g") for key in keys)] for number, step in enumerate(report["steps"], 1)]
        console.print_table(["step", *keys], rows, numeric=keys)
        print("block {block}: {trained_parameters:,} trained and {frozen_parameters:,} frozen values".format(**report))
        print(f"peak memory {_core.format_bytes(report['peak_bytes'])}; wrote {args.output}")
    note("the probe passed" if report["passed"] else f"the probe FAILED: {report['failure']}")
    return 0 if report["passed"] else 1
