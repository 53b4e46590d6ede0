"""A clip or a still, cut to H3's frame counts and grid."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice, takewhile
from pathlib import Path

import numpy as np

from halfbyte._calls import Array
from halfbyte._core import FRAMES_PER_SECOND, Error, align_frames, whole_frames
from halfbyte._media import clips
from halfbyte._media.medium import fitted

_GRID = 32


@dataclass(frozen=True)
class Limits:
    pixels: int
    frames: int
    sample_rate: int


@dataclass
class Media:
    frames: Array  # uint8 [1 or 17n + 5, height, width, 3]
    sound: Array | None  # float32 [2, samples]


def read(path: Path, limits: Limits, is_wanted: Callable[[], bool] = lambda: True) -> Media:
    """A track that holds only zeros counts as no sound. Once it no longer `is_wanted`, the clip is cut short."""
    wanted = align_frames(limits.frames) if limits.frames > 1 else 1
    with closing(clips.frames(path)) as shown:
        if (first := next(shown, None)) is None:
            raise Error(f"{path} has no frames")
        canvas = _canvas(path, *first.size, limits)
        rest = takewhile(lambda _: is_wanted(), islice(shown, wanted - 1))
        frames = np.concatenate(list(fitted(chain([first], rest), canvas)))
    whole = whole_frames(len(frames))
    sound = clips.sound(path, limits.sample_rate, whole / FRAMES_PER_SECOND) if whole > 1 and is_wanted() else None
    return Media(frames[:whole], sound if sound is not None and sound.any() else None)


def _canvas(path: Path, width: float, height: float, limits: Limits) -> tuple[int, int]:
    """The picture's proportions on the grid, within the limit, and never enlarged."""
    if min(width, height) < _GRID:
        raise Error(f"{path} is {width:.0f}x{height:.0f}, but each side needs {_GRID} pixels or more")
    scale = min(1.0, math.sqrt(limits.pixels / (width * height)))
    sides = [min(max(1, round(side * scale / _GRID)), int(side // _GRID)) for side in (width, height)]
    while math.prod(sides) * _GRID**2 > limits.pixels and max(sides) > 1:
        overshoots = [(count > 1) * count / side for count, side in zip(sides, (width, height), strict=True)]
        sides[overshoots.index(max(overshoots))] -= 1
    return sides[0] * _GRID, sides[1] * _GRID
