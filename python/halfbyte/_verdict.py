"""Prints the report of `diff` and `check`."""

import argparse
from collections.abc import Mapping
from typing import Any

from halfbyte import _console, _html

_FIGURES = ["max abs", "mean abs", "relative", "floor", "own", "own floor", "cosine"]
_MOST_NAMED = 8


def conclude(args: argparse.Namespace, report: Mapping[str, Any]) -> int:
    """Writes `report` as the flags ask, and returns the exit status."""
    if skipped := report["skipped"]:
        more = f" and {len(skipped) - _MOST_NAMED} more" if len(skipped) > _MOST_NAMED else ""
        _console.note(f"not compared, as one side lacks them: {', '.join(skipped[:_MOST_NAMED])}{more}")
    _html.write(args.html, report)
    if args.json:
        _console.print_json(report)
    else:
        _print_stages(report)
        _print_verdict(report)
    return 0 if report["first_divergence"] is None else 1


def _figure(value: float | None) -> str:
    return "inf" if value is None else f"{value:.2e}" if value else "0"


def _print_stages(report: Mapping[str, Any]) -> None:
    has_own = any("own" in stage for stage in report["stages"])
    rows = []
    for stage in report["stages"]:
        figures = [stage[key] for key in ("max_abs", "mean_abs", "relative", "noise_floor")]
        if has_own:
            figures += [stage.get("own", stage)[key] for key in ("relative", "noise_floor")]
        remarks = [f"diverges: {stage['where']['summary']}"] if stage["diverges"] else []
        remarks += [f"{count} not finite" for count in [stage["non_finite"]["actual"]] if count]
        rows.append([stage["name"], *map(_figure, figures), f"{stage['cosine']:.6f}", "; ".join(remarks)])
    headings = [heading for heading in _FIGURES if has_own or not heading.startswith("own")]
    _console.print_table(["stage", *headings, ""], rows, numeric=_FIGURES)


def _print_verdict(report: Mapping[str, Any]) -> None:
    assumed = f"{report['assumed']['dtype']}, {report['assumed']['precision']}"
    if report["first_divergence"] is None:
        print(f"\nno divergence (floors for {assumed})")
        return
    first = next(stage for stage in report["stages"] if stage["diverges"])
    print(f"\nfirst divergence: {first['name']} (floors for {assumed})")
    print(f"where: {first['where']['summary']}")
    print(f"cause: {report['cause']}")
