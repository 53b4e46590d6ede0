"""`check --modules`: its call and its report."""

import argparse
import re
from collections.abc import Mapping
from typing import Any

from halfbyte import _core, _hub
from halfbyte._cli import console, flags

# Every kind of layer has had its turn by then, so a name without a number needs no later shard.
_FIRST_LAYERS = range(4)
_FIGURES = [
    "M",
    "error",
    "loop error",
    "loop differing",
    "hs: norm",
    "hs: gates",
    "fused differing",
    "residual differing",
]


def _layers_to_fetch(modules: list[str]) -> set[int]:
    numbers = [re.search(r"(?:^|\.)(\d{1,6})\.", name) for name in modules]
    return {layer for found in numbers for layer in ([int(found[1])] if found else _FIRST_LAYERS)}


def run(args: argparse.Namespace) -> int:
    model = _hub.resolve(args.model, args.revision, args.layers or _layers_to_fetch(args.modules))
    with console.progress("checking") as progress:
        report = _core.check_modules(
            str(model),
            flags.load_options(args),
            modules=args.modules,
            layers=list(args.layers or []),
            rows=args.rows,
            tp=args.tp or 1,
            rank=args.rank or 0,
            progress=progress,
        )
    console.note_run(report["run"])
    console.print_report(report, args.json, _print)
    return 0 if report["first_divergence"] is None else 1


def _error(*stages: Mapping[str, Any]) -> str:
    errors = [stage["relative"] for stage in stages]
    return console.figure(None if None in errors else max(errors))


def _describe(result: Mapping[str, Any]) -> list[object]:
    producers = result["producers"]
    norm = producers["add_norm"]
    stages = [result["reference"], result["loop"], *(stage for each in producers.values() for stage in each.values())]
    failed = [stage["name"].rpartition("].")[2] for stage in stages if stage["diverges"]]
    return [
        result["M"],
        _error(result["reference"]),
        _error(result["loop"]),
        f"{result['loop']['differing']}/{result['elements']}",
        _error(norm["hs"]),
        _error(*(each["hs"] for each in producers.values() if each is not norm)),
        sum(each["fused"]["differing"] for each in producers.values()),
        norm["residual"]["differing"],
        ", ".join(result["kernels"]),
        f"diverges: {', '.join(failed)}" if failed else "ok",
    ]


def _print(report: Mapping[str, Any]) -> None:
    for module in report["modules"]:
        share = f", rank {report['rank']} of {report['tp']} by {module['split']}" if report["tp"] > 1 else ""
        print(
            f"{module['name']}: K={module['K']} N={module['N']} partitions={module['partitions']}, "
            f"{module['distinct_rotations']} distinct rotation(s){share}"
        )
        console.print_table([*_FIGURES, "kernels", ""], map(_describe, module["rows"]), numeric=_FIGURES)
        print()
    if report["first_divergence"] is None:
        print(f"no divergence (all outputs against float32 on the CPU's {report['reference_kernels']} kernels)")
    else:
        print(f"first divergence: {report['first_divergence']}\ncause: {report['cause']}")
