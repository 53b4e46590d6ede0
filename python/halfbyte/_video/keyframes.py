"""Pictures as people save them, put on the clip's canvas."""

import io
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from halfbyte import _core
from halfbyte._core import Error

if TYPE_CHECKING:
    from PIL.Image import Image

Picture = Any  # a path, a Pillow image, or a uint8 array [height, width, 3]

_MOST_PIXELS = 120_000_000


def put_on_canvas(
    first: Picture | None, last: Picture | None, width: int | None, height: int | None
) -> tuple[tuple[int, int], list[Any]]:
    """The canvas, and each keyframe as uint8 [height, width, 3] or None.

    The leading keyframe gives the canvas the sides that are left open, and is stretched to it. The other covers it.
    """
    images = [None if picture is None else read_picture(picture) for picture in (first, last)]
    leading = next((image for image in images if image is not None), None)
    canvas = _core.choose_canvas(width, height, (16, 9) if leading is None else leading.size)
    return canvas, [None if image is None else fit(image, canvas, cover=image is not leading) for image in images]


def read_picture(picture: Picture) -> "Image":
    """Upright, in 8-bit sRGB, and on white where it is transparent."""
    from PIL import Image, ImageOps

    is_file = isinstance(picture, str | os.PathLike)
    try:
        if not is_file:
            image = picture if isinstance(picture, Image.Image) else Image.fromarray(picture)
            return _to_srgb(ImageOps.exif_transpose(image) or image)
        with Image.open(Path(picture).expanduser()) as image:
            if image.width * image.height > _MOST_PIXELS:
                raise Error(f"{picture} is {image.width} x {image.height}, and the limit is {_MOST_PIXELS:,} pixels")
            return _to_srgb(ImageOps.exif_transpose(image) or image)
    except FileNotFoundError:
        raise Error(f"{picture}: no such file") from None
    except (OSError, ValueError, TypeError, AttributeError, SyntaxError, Image.DecompressionBombError) as error:
        what = picture if is_file else "a keyframe"
        raise Error(f"{what} cannot be read as a picture, such as a PNG or a JPEG: {error}") from None


def _to_srgb(image: "Image") -> "Image":
    from PIL import Image

    profile = image.info.get("icc_profile")
    if image.mode.startswith("I"):  # 16-bit greyscale, which a plain conversion would clip
        image = image.convert("I").point(lambda level: level / 257 + 0.5).convert("L")
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    colours = image if image.mode == "CMYK" else image.convert("RGBA").convert("RGB")
    rgb = (_apply_profile(colours, profile) if profile else colours).convert("RGB")
    return rgb if alpha is None else Image.composite(rgb, Image.new("RGB", rgb.size, "white"), alpha)


def _apply_profile(image: "Image", profile: bytes) -> "Image":
    """Phones save in Display P3. A profile that is damaged or for other channels is ignored, as viewers ignore it."""
    from PIL import ImageCms

    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        return ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    except (ImageCms.PyCMSError, OSError):
        return image


def fit(image: "Image", canvas: tuple[int, int], *, cover: bool) -> Any:
    import numpy as np
    from PIL import Image

    width, height = size = canvas
    if cover:
        scale = max(width / image.width, height / image.height)
        size = max(width, round(image.width * scale)), max(height, round(image.height * scale))
        if size[0] * size[1] > _MOST_PIXELS:
            raise Error(f"a picture of {image.width} x {image.height} is too narrow to cover {width} x {height}")
    left, top = (size[0] - width) // 2, (size[1] - height) // 2
    return np.array(image.resize(size, Image.Resampling.LANCZOS).crop((left, top, left + width, top + height)))
