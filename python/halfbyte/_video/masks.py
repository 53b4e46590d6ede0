"""Masks, as editors save them."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from halfbyte import _core
from halfbyte._calls import Array
from halfbyte._core import Error
from halfbyte._media import clips, pictures
from halfbyte._media.medium import Medium, Size, as_values
from halfbyte._video.edits import held_until

_NOISE = 16  # in levels of grey
_NEARLY_ALL, _STRAY = 0.98, 0.0005  # shares of the pixels


def read_mask(given: Any, frames: int, canvas: Size) -> Array:
    """uint8 [1 or frames, height, width], white where the picture is made anew."""
    if not isinstance(given, str | os.PathLike | Mapping | Image.Image):
        given = _as_pixels(as_values(given, "the mask"))
    medium = Medium(given, "the mask", 0)
    if medium.kind == "audio":
        raise Error(f"{medium.name} is no picture or clip, as a mask must be")
    if medium.kind == "video" and medium.path and clips.starts_transparent(medium.path):
        raise Error(f"{medium.name} has transparency; save a mask that moves as white on black")
    if medium.kind == "image" and (opacity := pictures.read_opacity(medium.path or given)) is not None:
        medium = Medium(_flattened(medium, np.asarray(opacity)), medium.name, 0)
    mask = np.stack([np.asarray(Image.fromarray(frame).convert("L")) for frame in medium.frames(frames, canvas)])
    if len(mask) > 1 and _core.align_frames(len(mask)) < frames:
        raise Error(f"{medium.name} has {len(mask)} frames, but a mask needs one, or the clip's {frames}")
    return held_until(mask, frames) if len(mask) > 1 else mask


def _as_pixels(values: Array) -> Any:
    levels = values if values.dtype == np.uint8 else (values.clip(0, 1) * 255).round().astype(np.uint8)
    if levels.ndim == 3 and levels.shape[-1] == 4:
        return Image.fromarray(levels)
    channels = levels if levels.ndim > 2 and levels.shape[-1] <= 4 else levels[..., None]
    if channels.ndim not in (3, 4) or channels.shape[-1] not in (1, 3):
        raise Error(f"the mask is {list(values.shape)}, but must be [height, width] or [frames, height, width]")
    return np.repeat(channels, 3 // channels.shape[-1], axis=-1)


def _flattened(medium: Medium, alpha: Array) -> Image.Image:
    """White paint marks what changes. In a photograph a hole does, as from ComfyUI's mask editor."""
    on_white = np.asarray(next(medium.images()).convert("L"))
    paint = on_white[alpha > 255 - _NOISE].astype(int)
    is_white = paint > 255 - _NOISE
    is_painted = is_white.any() and np.mean(is_white | (paint < _NOISE)) >= _NEARLY_ALL
    if is_painted or np.mean(alpha < 128) < _STRAY:
        return Image.fromarray((on_white.astype(int) + alpha - 255).clip(0).astype(np.uint8))  # on black
    if paint.size and np.mean(np.abs(paint - np.median(paint)) <= 1) >= _NEARLY_ALL:
        raise Error(
            f"{medium.name} is one colour with transparency, and either could be meant; save it as white on black"
        )
    return Image.fromarray(255 - alpha)
