"""Keyframes, put on the clip's canvas."""

from typing import Any

from halfbyte import _core

Picture = Any  # a path, a Pillow image, or a uint8 array [height, width, 3]

_USUAL_PROPORTIONS = (16, 9)


def put_on_canvas(
    first: Picture | None, last: Picture | None, width: int | None, height: int | None, rule: list[int] | None = None
) -> tuple[tuple[int, int], list[Any]]:
    """The canvas, and each keyframe as uint8 [height, width, 3] or None.

    The leading keyframe gives the canvas the sides that are left open, and is stretched to it. The other covers it.
    """
    if first is None and last is None:
        return _core.choose_canvas(width, height, _USUAL_PROPORTIONS, rule), [None, None]
    from halfbyte._media.pictures import fit, read_picture

    images = [None if picture is None else read_picture(picture) for picture in (first, last)]
    leading = next(image for image in images if image is not None)
    canvas = _core.choose_canvas(width, height, leading.size, rule)
    return canvas, [None if image is None else fit(image, canvas, cover=image is not leading) for image in images]
