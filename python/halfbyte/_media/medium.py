"""A picture, a clip or a sound that the user gives, as a file or in memory."""

import gc
import os
from collections import deque
from collections.abc import Generator, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from halfbyte import _core
from halfbyte._calls import Array
from halfbyte._core import Error
from halfbyte._media import clips, pictures

Size = tuple[int, int]
_FRAMES_AT_ONCE = 16


class Medium:
    """In memory: a Pillow image, uint8 [height, width, 3] or [frames, height, width, 3] at 24 a second, a float
    waveform [1 or 2, samples] at `rate`, or a mapping with such "pixels" and "waveform"."""

    def __init__(self, given: Any, what: str, rate: int) -> None:
        if isinstance(given, Mapping) and given.get("output"):
            given = given["output"]
        self.path = Path(given).expanduser() if isinstance(given, str | os.PathLike) else None
        self.name, self._rate = str(self.path or what), rate
        self._pixels = self._waveform = None
        if isinstance(given, Mapping):
            self._pixels, self._waveform = given.get("pixels"), given.get("waveform")
        elif isinstance(given, Image.Image):
            self._pixels = given
        elif self.path is None:
            values = as_values(given, what)
            is_sound = values.ndim == 1 or (values.ndim == 2 and len(values) <= 2)
            self._pixels, self._waveform = (None, values) if is_sound else (values, None)
        if self._waveform is not None and as_values(self._waveform, what).dtype.kind != "f":
            raise Error(f"{what} must have samples that are floats from -1 to 1")

    @property
    def kind(self) -> str:
        return ("audio", "image", "video")[len(self._opening)]

    @property
    def size(self) -> Size:
        if not self._opening:
            raise Error(f"{self.name} has no frames")
        return self._opening[0]

    def images(self, *, rounds_end: bool = False) -> Generator[Image.Image, None, None]:
        if self.path is not None and clips.has_frames(self.path):
            yield from clips.frames(self.path, rounds_end=rounds_end)
        elif self._pixels is not None:
            for picture in (
                self._pixels
                if not isinstance(self._pixels, Image.Image) and as_values(self._pixels, self.name).ndim == 4
                else [self._pixels]
            ):
                yield pictures.read_picture(picture, self.name)

    def end(self, most: int) -> tuple[int, list[Image.Image]]:
        """How many frames it has, and the last of them."""
        count = 0

        def last_of(run: Iterable[Any]) -> list[Any]:
            nonlocal count
            last = deque(enumerate(run, 1), maxlen=most)
            count = last[-1][0] if last else 0
            return [frame for _, frame in last]

        images = last_of(self.images()) if self.path is None else list(clips.frames(self.path, select=last_of))
        return count, images

    def frames(self, most: int, canvas: Size, *, as_reference: bool = False) -> Array:
        """uint8 [count, height, width, 3], cropped to cover the canvas, or stretched to it `as_reference`."""
        with closing(self.images(rounds_end=as_reference and self.kind == "video")) as images:
            return np.concatenate(list(fitted(islice(images, most), canvas, cover=not as_reference)))

    def sound(self, seconds: float) -> Array | None:
        """float32 [1 or 2, samples] at the rate: up to `seconds` from the first frame."""
        if self.path is not None:
            heard = clips.recording(self.path, seconds)
            return None if heard is None else _core.resample(*heard, self._rate)
        if self._waveform is None:
            return None
        return np.atleast_2d(np.asarray(self._waveform, np.float32))[:, : int(seconds * self._rate)].copy()

    @cached_property
    def _opening(self) -> list[Size]:
        with closing(self.images()) as images:
            return [image.size for image in islice(images, 2)]


def as_values(given: Any, what: str) -> Array:
    try:
        return np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise Error(f"{what} must be a path, a Pillow image or one array on the CPU: {error}") from None


def fitted(images: Iterable[Image.Image], canvas: Size, *, cover: bool = True) -> Generator[Array, None, None]:
    """Runs of frames on the canvas, which all cores resize."""
    images = iter(images)
    fit = partial(pictures.fit, canvas=canvas, cover=cover)
    count = 0
    with ThreadPoolExecutor(_core.available_cores()) as pool:
        while run := list(pool.map(fit, islice(images, _FRAMES_AT_ONCE))):
            count += len(run)
            yield np.stack(run)
    if count > 1:
        gc.collect()  # av's filter graphs hold their frames in cycles, which are too few to set the collector off
