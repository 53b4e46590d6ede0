"""Check every kernel that this machine would use against its reference.

Needs no model. The report holds no user name, host name or path, so it can be sent as it is. Every precision is
tried, unless --precision or --recipe names one. Exits with 1 if a kernel fails.
"""

import argparse
import platform
from collections.abc import Mapping
from typing import Any

from halfbyte import _core
from halfbyte._cli import console, flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_options(parser)


def run(args: argparse.Namespace) -> int:
    with console.progress("checking kernels") as progress:
        report = _core.doctor(flags.load_options(args), progress)
    report["versions"]["python"] = platform.python_version()
    report["machine"]["system"] = f"{platform.system()} {platform.machine()}"
    console.print_report(report, args.json, _print_report)
    return 0 if report["ok"] else 1


def _print_report(report: Mapping[str, Any]) -> None:
    for section in ("run", "machine", "versions"):
        for name, value in report[section].items():
            print(f"{name.replace('_', ' '):<20}{', '.join(value) if isinstance(value, list) else value}")
    print()
    kernels = report["kernels"]
    headings = ["trial", "result", "error", "bound", "ms", "kernels used"]
    console.print_table(headings, map(_row, kernels), numeric=["error", "bound", "ms"])
    print()
    failed = [entry for entry in kernels if not entry["ok"]]
    for entry in failed:
        print(f"FAILED {entry['name']}: {entry.get('message', 'its result differs from the reference')}")
    print(f"{len(kernels) - len(failed)} of {len(kernels)} trials passed in {report['seconds']:.1f} s")


def _row(entry: Mapping[str, Any]) -> list[str]:
    return [
        entry["name"],
        "ok" if entry["ok"] else "FAILED",
        "-" if entry.get("error") is None else f"{entry['error']:.1e}",
        f"{entry['bound']:.1e}",
        f"{1000 * entry['seconds']:.3f}" if "seconds" in entry else "-",
        ", ".join(entry["used"]),
    ]
