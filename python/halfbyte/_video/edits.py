"""The clip that another is made from or goes on from, with its masks and its soundtrack."""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice

import numpy as np

from halfbyte import _core
from halfbyte._calls import Array
from halfbyte._core import FRAMES_PER_SECOND, Error
from halfbyte._media.medium import Medium, Size, fitted


@dataclass
class Earlier:
    """What an extended clip has before the frames that are sampled."""

    medium: Medium
    canvas: Size
    count: int
    waveform: Array
    stamp: object

    def frames(self) -> Iterator[Array]:
        with closing(self.medium.images()) as images:
            yield from fitted(islice(images, self.count), self.canvas)
        if _stamp(self.medium) != self.stamp:
            raise Error(f"{self.medium.name} has changed since it was read")


def _stamp(medium: Medium) -> object:
    status = medium.path.stat() if medium.path else None
    return status and (status.st_size, status.st_mtime_ns)


def is_latents(medium: Medium) -> bool:
    return medium.path is not None and medium.path.suffix.lower() == ".safetensors"


def read_source(medium: Medium, most: int, canvas: Size, inputs: _core.ClipInputs) -> int:
    """Returns how many frames it has, up to `most`. Its last frame fills its last chunk."""
    frames = medium.frames(most, canvas)
    count = _core.align_frames(len(frames))
    inputs.set_source(_core.Media(held_until(frames, count), medium.sound(len(frames) / FRAMES_PER_SECOND)))
    return len(frames)


def read_end(medium: Medium, overlap: int, frames: int, canvas: Size, rate: int, inputs: _core.ClipInputs) -> Earlier:
    """The last `overlap` frames and their sound become the start of the new clip, and stay."""
    stamp = _stamp(medium)
    count, last = medium.end(_core.align_frames(overlap))
    kept = _core.whole_frames(len(last))
    if kept >= frames:
        raise Error(f"going on from {medium.name} repeats its last {kept} frames, so --frames must be more than that")
    waveform = np.zeros((2, math.ceil(count * rate / FRAMES_PER_SECOND)), np.float32)
    if (heard := medium.sound(count / FRAMES_PER_SECOND)) is not None:
        waveform[:, : heard.shape[1]] = heard[:, : waveform.shape[1]]
    seam = round((count - kept + frames) * rate / FRAMES_PER_SECOND) - round(frames * rate / FRAMES_PER_SECOND)
    inputs.set_source(_core.Media(np.concatenate(list(fitted(last[-kept:], canvas))), waveform[:, seam:].copy()))
    inputs.set_redone(kept, frames)
    return Earlier(medium, canvas, count - kept, waveform[:, :seam], stamp)


def held_until(frames: Array, count: int) -> Array:
    return frames if len(frames) == count else np.concatenate([frames, frames[[-1] * (count - len(frames))]])
