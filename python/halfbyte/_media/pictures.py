"""Stills and animations, through Pillow."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from halfbyte._calls import Array, FilePath
from halfbyte._core import Error
from halfbyte._media import colours

MOST_PIXELS = 120_000_000

_ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")  # the further frames of a TIFF or a JPEG are pages and previews
_TOO_SHORT_MS, _DEFAULT_MS = 10, 100  # browsers replace the one delay by the other
_HEADER_BYTES = 1 << 16
# The primaries and the transfer, which Pillow does not report.
_COLOUR_CODES = {
    "PNG": re.compile(rb"\x00\x00\x00\x04cICP(.)(.)", re.DOTALL),
    "AVIF": re.compile(rb"colrnclx\x00(.)\x00(.)", re.DOTALL),
}
# Pillow reads none of these, and libav would give one tile of a HEIC, or an EXR's linear light as it is.
_UNREAD = {
    "a HEIC photograph": rb"(?s)....ftyp(hei[cxms]|hev[cx]|mif1|msf1)",
    "a JPEG XL picture": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "an OpenEXR picture": rb"v/1\x01",
}


def read_picture(picture: Any, what: str = "a keyframe") -> Image.Image:
    """A path, a Pillow image or a uint8 array: upright, in 8-bit sRGB, and on white where it is transparent."""
    if isinstance(picture, str | os.PathLike):
        with _opened(picture) as (image, codes):
            return _shown(image, codes)
    with _reading(what):
        return _shown(picture if isinstance(picture, Image.Image) else Image.fromarray(picture), b"")


def read_opacity(picture: Any) -> Image.Image | None:
    """The upright alpha channel of a path or a Pillow image, unless it is opaque throughout."""
    if isinstance(picture, Path) and is_picture(picture):
        with _opened(picture) as (image, _):
            return read_opacity(image)
    if not isinstance(picture, Image.Image) or not picture.has_transparency_data:
        return None
    alpha = (ImageOps.exif_transpose(picture) or picture).convert("RGBA").getchannel("A")
    return None if alpha.getextrema() == (255, 255) else alpha


def is_picture(path: Path) -> bool:
    """By its content."""
    with _reading(path):
        try:
            with Image.open(path) as image:
                return image.format != "MPEG"
        except UnidentifiedImageError:
            _refuse_unread(path)
            return False


def animation(path: Path) -> Iterator[tuple[Image.Image, float]]:
    """Each frame, and the seconds for which it stays. A still has one frame, of no length."""
    with _opened(path) as (image, codes):
        count = getattr(image, "n_frames", 1) if image.format in _ANIMATED else 1
        if count == 1:
            yield _shown(image, codes), 0
            return
        # An APNG may begin with a picture for viewers that cannot animate.
        for index in range(bool(image.info.get("default_image")), count):
            image.seek(index)
            shown, delay = _shown(image, codes), image.info.get("duration", 0)
            yield shown, (delay if delay > _TOO_SHORT_MS else _DEFAULT_MS) / 1000


def fit(image: Image.Image, canvas: tuple[int, int], *, cover: bool) -> Array:
    """uint8 [height, width, 3]: stretched to the canvas, or scaled to `cover` it and cropped around its centre."""
    width, height = size = canvas
    if cover:
        scale = max(width / image.width, height / image.height)
        size = max(width, round(image.width * scale)), max(height, round(image.height * scale))
        if size[0] * size[1] > MOST_PIXELS:
            raise Error(f"a picture of {image.width} x {image.height} is too narrow to cover {width} x {height}")
    left, top = (size[0] - width) // 2, (size[1] - height) // 2
    return np.array(image.resize(size, Image.Resampling.LANCZOS).crop((left, top, left + width, top + height)))


def require_size(name: object, width: int, height: int) -> None:
    if width * height > MOST_PIXELS:
        raise Error(f"{name} is {width} x {height}, and the limit is {MOST_PIXELS:,} pixels")


def _shown(image: Image.Image, codes: bytes) -> Image.Image:
    image.load()  # a TIFF is turned here, and loses its tag
    shown = colours.to_srgb(image, *codes)
    shown.info = {}
    shown.getexif()[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
    return ImageOps.exif_transpose(shown) or shown


def _refuse_unread(path: Path) -> None:
    for kind, start in _UNREAD.items():
        if re.match(start, _header(path)):
            raise Error(f"{path} is {kind}; export it as a JPEG or a PNG") from None


def _header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEADER_BYTES)


@contextmanager
def _opened(name: FilePath) -> Iterator[tuple[Image.Image, bytes]]:
    path = Path(name).expanduser()
    with _reading(path), Image.open(path) as image:
        require_size(name, *image.size)
        pattern = _COLOUR_CODES.get(image.format or "")
        codes = pattern.search(_header(path)) if pattern and path.is_file() else None
        yield image, b"".join(codes.groups()) if codes else b""


@contextmanager
def _reading(name: Path | str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise Error(f"{name}: no such file") from None
    except (
        *(OSError, EOFError, ValueError, TypeError, AttributeError, SyntaxError, RuntimeError),
        Image.DecompressionBombError,
    ) as error:
        if isinstance(error, Error):
            raise
        if isinstance(error, UnidentifiedImageError) and Path(name).is_file():
            _refuse_unread(Path(name))
        raise Error(f"{name} cannot be read as a picture, such as a PNG or a JPEG: {error}") from None
