"""The log of a run, and its plot."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from halfbyte import _core
from halfbyte._calls import Report

Points = Sequence[tuple[float, float]]

_WIDTH, _HEIGHT, _LEFT, _MARGIN = 720, 260, 72, 40
_MOST_POINTS = 2000
_TITLE = "loss of each step, and its running mean"


class Log:
    """JSON Lines: one for each step, and one for each validation."""

    def __init__(self, path: Path, steps_done: int) -> None:
        """Drops what a killed run wrote after its last checkpoint."""
        self._path = path
        self.lines: list[Report] = []
        for text in path.read_text(errors="replace").split("\n") if steps_done and path.exists() else ():
            with suppress(ValueError, KeyError, TypeError):
                if (line := json.loads(text))["step"] <= steps_done:
                    self.lines.append(line)
        _core.write_text_file(str(path), "".join(json.dumps(line) + "\n" for line in self.lines))

    def add(self, line: Report) -> None:
        """A full disk leaves no half line."""
        size = self._path.stat().st_size if self._path.exists() else 0
        try:
            with self._path.open("a") as file:
                file.write(json.dumps(line) + "\n")
        except OSError as error:
            with suppress(OSError):
                os.truncate(self._path, size)
            raise _core.Error(f"cannot write {self._path}: {error.strerror or error}") from None
        self.lines.append(line)

    def having(self, key: str) -> list[Report]:
        return [line for line in self.lines if key in line]


def require_own(folder: Path) -> None:
    """Other programs use these names too. Only what an earlier run or probe left may be replaced."""
    mark = re.compile(f'"adapter_grad_norm"|"step": 0, "validation_loss"|{_TITLE}'.encode())
    for path in (folder / name for name in ("log.jsonl", "report.json", "loss.svg")):
        if path.is_file() and (text := path.read_bytes()) and not mark.search(text):
            raise _core.Error(f"{path} would be replaced: move it, or choose another folder")


def plot(log: Log) -> str:
    """An SVG. The validation loss moves far less than a step's does, so it has a panel of its own."""
    steps, checks = (
        [(line["step"], line[key]) for line in log.having(key) if line[key] is not None]
        for key in ("loss", "validation_loss")
    )
    last = max([1, *(step for step, _ in steps)])
    panels = {_TITLE: [(steps, "#a9c5e0"), (_smooth(steps), "#1f5f9e")]}
    if checks:
        panels["validation loss"] = [(checks, "#d1571b")]
    size = f'viewBox="0 0 {_WIDTH} {_HEIGHT * len(panels)}" font-family="sans-serif" font-size="12"'
    parts = [f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', '<rect width="100%" height="100%" fill="white"/>']
    for index, (title, curves) in enumerate(panels.items()):
        parts += [f'<g transform="translate(0 {_HEIGHT * index})">', *_panel(title, curves, last), "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def _panel(title: str, curves: Sequence[tuple[Points, str]], last: int) -> list[str]:
    losses = [loss for points, _ in curves for _, loss in points] or [0.0]
    lowest, span = min(losses), max(losses) - min(losses) or 1.0

    def place(step: float, loss: float) -> tuple[float, float]:
        x = _LEFT + (_WIDTH - _LEFT - _MARGIN) * step / last
        return round(x, 1), round(_HEIGHT - _MARGIN - (_HEIGHT - 2 * _MARGIN) * (loss - lowest) / span, 1)

    def line(points: Points, colour: str) -> str:
        corners = " ".join("{},{}".format(*place(*point)) for point in points[:: 1 + len(points) // _MOST_POINTS])
        return f'<polyline points="{corners}" fill="none" stroke="{colour}" stroke-width="1.5"/>'

    def label(x: float, y: float, text: str, anchor: str) -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="#333">{text}</text>'

    parts = [label(_LEFT, _MARGIN - 14, title, "start")]
    for quarter in range(5):
        loss, step = lowest + span * quarter / 4, round(last * quarter / 4)
        parts += [line([(0, loss), (last, loss)], "#e4e4e4")]
        parts += [label(_LEFT - 6, place(0, loss)[1] + 4, f"{loss:.5g}", "end")]
        parts += [label(place(step, 0)[0], _HEIGHT - _MARGIN + 18, f"step {step}", "middle")]
    return parts + [line(points, colour) for points, colour in curves]


def _smooth(points: Points) -> Points:
    memory = max(1, len(points) // 10)
    mean, means = 0.0, []
    for count, (step, loss) in enumerate(points, 1):
        mean += (loss - mean) / min(count, memory)
        means.append((step, mean))
    return means
