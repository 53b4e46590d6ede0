"""Prints the report of `diff` and `check`."""

import argparse
import textwrap
from collections.abc import Mapping
from typing import Any

from halfbyte._cli import console, html

_FIGURES = ["max abs", "mean abs", "relative", "floor", "own", "own floor", "cosine", "largest", "NaN"]
_MOST_NAMED = 8


def conclude(args: argparse.Namespace, report: Mapping[str, Any]) -> int:
    """Writes `report` as the flags ask, and returns the exit status."""
    if skipped := report["skipped"]:
        more = f" and {len(skipped) - _MOST_NAMED} more" if len(skipped) > _MOST_NAMED else ""
        console.note(f"not compared, as one side lacks them: {', '.join(skipped[:_MOST_NAMED])}{more}")
    html.write(args.html, report)
    if args.json:
        console.print_json(report)
    else:
        _print_stages(report)
        _print_choices(report)
        for trial in report.get("trials", []):
            _print_trial(trial)
        _print_verdict(report)
    return 0 if report["first_divergence"] is None else 1


def _print_stages(report: Mapping[str, Any]) -> None:
    has_own = any("own" in stage for stage in report["stages"])
    has_trials = "trials" in report
    rows = []
    for stage in report["stages"]:
        figures = [stage[key] for key in ("max_abs", "mean_abs", "relative", "noise_floor")]
        if has_own:
            figures += [stage.get("own", stage)[key] for key in ("relative", "noise_floor")]
        remarks = [f"diverges: {stage['where']['summary']}"] if stage["diverges"] else []
        remarks += [f"{count} not finite" for count in [stage["non_finite"]["actual"]] if count]
        remarks += [f"{count} rows may have had other experts" for count in [stage.get("excused_rows")] if count]
        sizes = [f"{stage['largest']:.4g}", stage["non_finite"]["actual"]] if has_trials else []
        cosine = f"{stage['cosine']:.6f}"
        rows.append([stage["name"], *map(console.figure, figures), cosine, *sizes, "; ".join(remarks)])
    figure_names = _FIGURES if has_trials else _FIGURES[:-2]
    headings = [heading for heading in figure_names if has_own or not heading.startswith("own")]
    console.print_table(["stage", *headings, ""], rows, numeric=_FIGURES)


def _print_choices(report: Mapping[str, Any]) -> None:
    if report["choices"]:
        print("\ntop-k choices:")
    for entry in report["choices"]:
        own = f" ({entry['own_agreement']:.2%} from equal inputs)" if "own_agreement" in entry else ""
        counts = f"{entry['agreement']:.2%} of {entry['choices']} agree{own}; {entry['differing_rows']} rows differ"
        print(f"  {entry['name']}: {counts if entry['choices'] else 'nothing to choose'}")


def _print_trial(trial: Mapping[str, Any]) -> None:
    print(f"\nlayer {trial['layer']} ({trial['kind']}), {trial['tokens']} token{'s' * (trial['tokens'] != 1)}:")
    sinks = " ".join(f"{sink:.3f}" for sink in trial["sinks"])
    print(textwrap.fill(sinks, 120, initial_indent="  sinks: ", subsequent_indent=" " * 9))
    print(
        f"  cosine: {trial['wo_b_cosine']:.6f} for wo_b alone, {trial['attention_cosine']:.6f} for the attention path"
    )
    if "top_tokens" in trial:
        print(f"  logits' deviation: {console.figure(trial['logits_deviation'], '.3f')}")
        for label, key in (("top tokens", "top_tokens"), ("the reference's", "reference_top_tokens")):
            print(f"  {label}: {', '.join(map(_token, trial[key]))}")
    for remark in trial["notes"]:
        print(f"  note: {remark}")


def _token(token: Mapping[str, Any]) -> str:
    text = f" {token['text']!r}" if "text" in token else ""
    return f"{token['id']}{text} ({token['logit']:.3f})"


def _print_verdict(report: Mapping[str, Any]) -> None:
    assumed = f"{report['assumed']['dtype']}, {report['assumed']['precision']}"
    if report["first_divergence"] is None:
        print(f"\nno divergence (floors for {assumed})")
        return
    first = next(stage for stage in report["stages"] if stage["diverges"])
    print(f"\nfirst divergence: {first['name']} (floors for {assumed})")
    print(f"where: {first['where']['summary']}")
    print(f"cause: {report['cause']}")
