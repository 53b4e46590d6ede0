"""The log of a run, and its plot."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from halfbyte import _core
from halfbyte._h3 import Report

_WIDTH, _HEIGHT, _MARGIN = 720, 360, 56
_MOST_POINTS = 2000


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
        self.lines.append(line)
        with self._path.open("a") as file:
            file.write(json.dumps(line) + "\n")

    def having(self, key: str) -> list[Report]:
        return [line for line in self.lines if key in line]


def plot(log: Log) -> str:
    """An SVG of each step's loss, its running mean, and the validation loss."""
    steps, checks = (
        [(line["step"], line[key]) for line in log.having(key) if line[key] is not None]
        for key in ("loss", "validation_loss")
    )
    points = steps + checks or [(0, 0.0)]
    last, highest = max(1, *(step for step, _ in points)), max(loss for _, loss in points) or 1.0

    def place(step: float, loss: float) -> tuple[float, float]:
        x = _MARGIN + (_WIDTH - 2 * _MARGIN) * step / last
        return round(x, 1), round(_HEIGHT - _MARGIN - (_HEIGHT - 2 * _MARGIN) * loss / highest, 1)

    def line(values: Sequence[tuple[float, float]], colour: str, width: float) -> str:
        shown = values[:: 1 + len(values) // _MOST_POINTS]
        corners = " ".join("{},{}".format(*place(*point)) for point in shown)
        return f'<polyline points="{corners}" fill="none" stroke="{colour}" stroke-width="{width}"/>'

    def label(x: float, y: float, text: str, anchor: str, colour: str = "#333") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{text}</text>'

    parts = ['<rect width="100%" height="100%" fill="white"/>']
    for quarter in range(5):
        loss, step = highest * quarter / 4, round(last * quarter / 4)
        parts += [line([(0, loss), (last, loss)], "#e4e4e4", 1)]
        parts += [label(_MARGIN - 6, place(0, loss)[1] + 4, f"{loss:.3g}", "end")]
        parts += [label(place(step, 0)[0], _HEIGHT - _MARGIN + 18, str(step), "middle")]
    parts += [label(_WIDTH / 2, _HEIGHT - 14, "step", "middle")]
    curves = {"loss": (steps, "#8fb3d6", 1), "running mean": (_smooth(steps), "#1f5f9e", 2)}
    for index, (name, (values, colour, width)) in enumerate({**curves, "validation": (checks, "#d1571b", 2)}.items()):
        parts += [line(values, colour, width), label(_MARGIN + 110 * index, _MARGIN - 20, name, "start", colour)]
    size = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


def _smooth(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    memory = max(1, len(points) // 10)
    mean, means = 0.0, []
    for count, (step, loss) in enumerate(points, 1):
        mean += (loss - mean) / min(count, memory)
        means.append((step, mean))
    return means
