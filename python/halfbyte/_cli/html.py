"""A comparison's report as one page, with no script and nothing to fetch."""

import argparse
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from halfbyte import Error, _core
from halfbyte._cli import console

_DOCTYPE = b"<!doctype html"
_TEMPLATE = Path(__file__).with_name("html.jinja")
_MOST_LABELS = 40
_HEAT_DECADES = 4


def add_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--html", metavar="FILE", help="also write the report as one self-contained page")


def check_target(path: str | None) -> None:
    """Refuses, before the work is done, a place that cannot be written or that holds something other than a page."""
    if path is None:
        return
    _core.require_writable(path)
    target = Path(path).resolve()
    if target.is_file() and target.suffix.lower() not in (".html", ".htm"):
        with target.open("rb") as file:
            if file.read(len(_DOCTYPE)).lower() not in (_DOCTYPE, b""):
                raise Error(f"{path} exists and is not an HTML page; choose another name for --html")


def write(path: str | None, report: Mapping[str, Any]) -> None:
    if path is not None:
        _core.write_text_file(path, render(report))


def render(report: Mapping[str, Any]) -> str:
    import jinja2

    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["figure"] = console.figure
    stages = report["stages"]
    first = next((stage for stage in stages if stage["name"] == report["first_divergence"]), None)
    heat = [value for row in (report["heat_map"] or {}).get("values", ()) for value in row]
    page = environment.from_string(_TEMPLATE.read_text(encoding="utf-8")).render(
        report=report,
        first=first,
        error_scale=_LogScale.over(_errors(stages)),
        heat_scale=_LogScale.over(heat, _HEAT_DECADES),
        labelled=_labelled(stages, first),
        colour=_colour,
    )
    return page.lstrip().encode(errors="backslashreplace").decode()


@dataclass(frozen=True)
class _LogScale:
    """From 10^low to 10^high."""

    low: int
    high: int

    @classmethod
    def over(cls, values: Iterable[float | None], most_decades: int = 12) -> "_LogScale":
        exponents = [math.log10(value) for value in values if value] or [-7.0]
        high = math.floor(max(exponents)) + 1
        return cls(max(math.floor(min(exponents)), high - most_decades), high)

    def share(self, value: float | None) -> float:
        """From 0 to 1. None stands for a figure that is not finite."""
        if not value:
            return 1 if value is None else 0
        return min(max((math.log10(value) - self.low) / (self.high - self.low), 0), 1)


def _errors(stages: Sequence[Mapping[str, Any]]) -> list[float | None]:
    figures = [*stages, *(stage["own"] for stage in stages if stage.get("own"))]
    return [each[key] for each in figures for key in ("relative", "noise_floor")]


def _labelled(stages: Sequence[Mapping[str, Any]], first: Mapping[str, Any] | None) -> range:
    """The stages whose names fit under the chart, the first divergence among them."""
    step = max(math.ceil(len(stages) / _MOST_LABELS), 1)
    return range(stages.index(first) % step if first else 0, len(stages), step)


def _colour(share: float) -> str:
    """From pale yellow to dark red. Lightness falls all the way, so the order holds for any colour vision."""
    return f"hsl({55 - 70 * share:.0f} 85% {96 - 72 * share:.0f}%)"
