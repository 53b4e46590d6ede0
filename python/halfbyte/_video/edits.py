"""The clip that another is made from or goes on from, with its masks and its soundtrack."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image

from halfbyte import _core
from halfbyte._calls import Array
from halfbyte._core import FRAMES_PER_SECOND, Error
from halfbyte._media import pictures
from halfbyte._media.medium import Medium, Size, fitted

_NEARLY_WHITE = 240


@dataclass
class Earlier:
    """What an extended clip has before the frames that are sampled."""

    medium: Medium
    canvas: Size
    count: int
    waveform: Array

    def frames(self) -> Iterator[Array]:
        done = 0
        with closing(self.medium.images()) as images:
            for run in fitted(islice(images, self.count), self.canvas):
                done += len(run)
                yield run
        if done != self.count:
            raise Error(f"{self.medium.name} has changed since it was read")


def is_latents(medium: Medium) -> bool:
    return medium.path is not None and medium.path.suffix.lower() == ".safetensors"


def read_source(medium: Medium, most: int, canvas: Size, inputs: _core.ClipInputs) -> int:
    """Returns how many frames it has, up to `most`. Its last frame fills its last chunk."""
    frames = medium.frames(most, canvas)
    count = _core.align_frames(len(frames))
    inputs.set_source(_core.Media(_held_until(frames, count), medium.sound(len(frames) / FRAMES_PER_SECOND)))
    return len(frames)


def read_end(medium: Medium, overlap: int, frames: int, canvas: Size, rate: int, inputs: _core.ClipInputs) -> Earlier:
    """The last `overlap` frames and their sound become the start of the new clip, and stay."""
    last: deque[Image.Image] = deque(maxlen=_core.align_frames(overlap))
    count = 0
    for image in medium.images():
        last.append(image)
        count += 1
    kept = _core.whole_frames(len(last))
    if kept >= frames:
        raise Error(f"going on from {medium.name} repeats its last {kept} frames, so --frames must be more than that")
    waveform = np.zeros((2, math.ceil(count * rate / FRAMES_PER_SECOND)), np.float32)
    if (heard := medium.sound(count / FRAMES_PER_SECOND)) is not None:
        waveform[:, : heard.shape[1]] = heard[:, : waveform.shape[1]]
    seam = round((count - kept) * rate / FRAMES_PER_SECOND)
    inputs.set_source(_core.Media(np.concatenate(list(fitted(list(last)[-kept:], canvas))), waveform[:, seam:].copy()))
    inputs.set_redone(kept, frames)
    return Earlier(medium, canvas, count - kept, waveform[:, :seam])


def read_mask(given: Any, frames: int, canvas: Size) -> Array:
    """uint8 [1 or frames, height, width], white where the picture is made anew."""
    if np.ndim(given) >= 2 and np.shape(given)[-1] != 3 and not isinstance(given, Image.Image):
        levels = np.asarray(given)
        levels = levels if levels.dtype == np.uint8 else (levels.clip(0, 1) * 255).round().astype(np.uint8)
        given = np.repeat(levels[..., None], 3, axis=-1)
    medium = Medium(given, "the mask", 0)
    if medium.kind == "audio":
        raise Error(f"{medium.name} is no picture or clip, as a mask must be")
    if medium.kind == "image" and (opacity := pictures.read_opacity(medium.path or given)) is not None:
        # White strokes on an empty layer mark what changes. Otherwise a hole does, as from ComfyUI's mask editor.
        are_strokes = np.asarray(next(medium.images())).min() >= _NEARLY_WHITE and opacity.getextrema()[1] > 0
        medium = Medium(opacity if are_strokes else opacity.point(lambda level: 255 - level), medium.name, 0)
    mask = np.stack([np.asarray(Image.fromarray(frame).convert("L")) for frame in medium.frames(frames, canvas)])
    if len(mask) > 1 and _core.align_frames(len(mask)) < frames:
        raise Error(f"{medium.name} has {len(mask)} frames, but a mask needs one, or the clip's {frames}")
    return _held_until(mask, frames) if len(mask) > 1 else mask


def _held_until(frames: Array, count: int) -> Array:
    return frames if len(frames) == count else np.concatenate([frames, frames[[-1] * (count - len(frames))]])
