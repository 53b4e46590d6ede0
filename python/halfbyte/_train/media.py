"""Clips and stills as people have them, brought to H3's frame rate, sample rate and grid."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from halfbyte._calls import Array
from halfbyte._core import FRAMES_PER_SECOND, Error
from halfbyte._video import keyframes

CLIP_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".gif")
STILL_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".avif")

_GRID = 32
_FIRST_FRAMES, _CHUNK_FRAMES = 5, 17
_UNNAMED_MATRIX = 2  # FFmpeg's number
_EARLY_SECONDS = 0.002  # containers round their times to milliseconds


@dataclass(frozen=True)
class Limits:
    pixels: int
    frames: int
    sample_rate: int


@dataclass
class Media:
    frames: Array  # uint8 [1 or 17n + 5, height, width, 3]
    sound: Array | None  # float32 [2, samples]


def read(path: Path, limits: Limits) -> Media:
    if path.suffix.lower() in STILL_SUFFIXES:
        image = keyframes.read_picture(path)
        return Media(keyframes.fit(image, _canvas(path, *image.size, limits), cover=True)[None], None)
    import av

    try:
        frames, start = _read_frames(path, limits)
        seconds = len(frames) / FRAMES_PER_SECOND
        return Media(frames, _read_sound(path, start, seconds, limits.sample_rate) if len(frames) > 1 else None)
    except (av.FFmpegError, ValueError) as error:
        raise Error(f"{path} cannot be read as a video: {getattr(error, 'strerror', error)}") from None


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


def _open(path: Path) -> Any:
    """A name may hold a colon, and a file may be a playlist; neither may lead anywhere but to files."""
    import av

    return av.open(f"file:{path}", options={"protocol_whitelist": "file"})


def _read_frames(path: Path, limits: Limits) -> tuple[Array, float]:
    """Also returns the time of the first frame."""
    wanted = limits.frames + (_FIRST_FRAMES - limits.frames) % _CHUNK_FRAMES if limits.frames > 1 else 1
    frames: list[Array] = []
    with _open(path) as container:
        stream = container.streams.best("video")
        if stream is None:
            raise Error(f"{path} has no video track")
        stretch = float(stream.sample_aspect_ratio or 1)
        start = canvas = None
        for frame, begins, ends in _spans(container.decode(stream), float(stream.guessed_rate or FRAMES_PER_SECOND)):
            start = begins if start is None else start
            # Each of our frames shows what is on the screen at its moment.
            due = min(wanted, math.ceil((ends - start - _EARLY_SECONDS) * FRAMES_PER_SECOND))
            if due > len(frames):
                image = _upright(frame, stretch)
                canvas = canvas or _canvas(path, *image.size, limits)
                frames += [keyframes.fit(image, canvas, cover=True)] * (due - len(frames))
            if len(frames) == wanted:
                break
    if start is None or not frames:
        raise Error(f"{path} has no frames")
    whole = len(frames) - (len(frames) - _FIRST_FRAMES) % _CHUNK_FRAMES if len(frames) >= _FIRST_FRAMES else 1
    return np.stack(frames[:whole]), start


def _spans(frames: Iterator[Any], usual_rate: float) -> Iterator[tuple[Any, float, float]]:
    """Each frame with the times at which it appears and is replaced."""
    shown, since = None, -1 / usual_rate
    for frame in frames:
        time = since + 1 / usual_rate if frame.time is None else frame.time
        if shown is not None:
            yield shown, since, time
        shown, since = frame, time
    if shown is not None:
        yield shown, since, since + 1 / usual_rate


def _upright(frame: Any, stretch: float) -> Image.Image:
    # Players take a large picture that names no matrix as BT.709; FFmpeg would take BT.601.
    is_unnamed_hd = frame.colorspace == _UNNAMED_MATRIX and (frame.width >= 1280 or frame.height > 576)
    image: Image.Image = frame.to_image(src_colorspace="ITU709" if is_unnamed_hd else None)
    if stretch != 1:
        image = image.resize((round(image.width * stretch), image.height), Image.Resampling.LANCZOS)
    return image.rotate(frame.rotation, expand=True)


def _read_sound(path: Path, start: float, seconds: float, rate: int) -> Array | None:
    """The stereo that plays from `start` on. A track that holds only zeros counts as none."""
    import av

    sound = np.zeros((2, math.ceil(seconds * rate)), np.float32)
    with _open(path) as container:
        stream = container.streams.best("audio")
        if stream is None:
            return None
        # FFmpeg would put one channel on both sides at a lower level.
        resampler = av.AudioResampler("fltp", "mono" if stream.codec_context.channels == 1 else "stereo", rate)
        place = None
        for frame in _then_none(container.decode(stream)):
            if place is None:
                place = 0 if frame is None or frame.time is None else round((frame.time - start) * rate)
            for part in resampler.resample(frame):
                target = sound[:, max(place, 0) : max(place + part.samples, 0)]
                target[:] = part.to_ndarray()[:, max(-place, 0) :][:, : target.shape[1]]
                place += part.samples
            if place >= sound.shape[1]:
                break
    if not np.isfinite(sound).all():
        raise Error(f"{path} has sound that is not finite")
    return sound if sound.any() else None


def _then_none(frames: Iterator[Any]) -> Iterator[Any]:
    """None makes a resampler give up what it still holds."""
    yield from frames
    yield None
