"""Show a checkpoint's dialect, its layers' formats and the memory that it needs.

It takes partial models, and reads only headers unless asked to verify.
"""

import argparse
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from halfbyte import _core
from halfbyte._cli import console, flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument("--verify", action="store_true", help="also read every value, and refuse a damaged file")
    flags.add_option(parser, "threads")


def run(args: argparse.Namespace) -> int:
    path = str(flags.model_path(args))
    with console.progress("verifying") as progress:
        report = _core.inspect(path, flags.load_options(args), args.verify, progress)
    console.print_report(report, args.json, _print)
    return 0


def _print_layers(layers: list[Mapping[str, Any]]) -> None:
    """One line for all the layers that differ only in their numbers."""
    counts = Counter(map(_describe, layers))
    first_names = {_describe(layer): layer["name"] for layer in reversed(layers)}
    rows = [(first_names[kind] if count == 1 else kind[0], count, *kind[1:]) for kind, count in counts.items()]
    if rows:
        console.print_table(["layer", "count", "format", "shape", "with"], rows, numeric=["count"])
        print()


def _describe(layer: Mapping[str, Any]) -> tuple[str, ...]:
    shape = " x ".join(str(layer[axis]) for axis in ("experts", "rows", "cols") if axis in layer)
    return re.sub(r"\b\d+\b", "*", layer["name"]), layer["format"], shape, ", ".join(layer["extras"])


def _print(report: Mapping[str, Any]) -> None:
    _print_layers(report["layers"])
    size = _core.format_bytes
    lines = [("family", report["family"])] if report["family"] else []
    lines += [("dialect", report["dialect"]), *(("evidence", line) for line in report["evidence"])]
    for name, totals in report["formats"].items():
        lines.append((name, f"{totals['layers']} layer(s), {totals['weights']:,} weights, {size(totals['bytes'])}"))
    lines.append(("on disk", f"{size(report['bytes'])}: {report['tensors']} tensor(s) in {report['files']} file(s)"))
    lines.append(("in memory", f"{size(report['memory_bytes'])} for the weights, before caches and activations"))
    lines += [("note", line) for line in report["notes"]]
    if report["verified"]:
        lines.append(("verified", "every value was read"))
    for label, text in lines:
        print(f"{label:<10} {text}")
