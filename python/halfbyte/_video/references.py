"""References and guides, at the sizes and rates that H3 was conditioned on."""

from collections.abc import Sequence
from typing import Any

from halfbyte import _core
from halfbyte._core import FRAMES_PER_SECOND, Error
from halfbyte._media.medium import Medium, Size

_WIDEST_RATIO = 4


def open_references(given: Sequence[Any], rate: int) -> list[Medium]:
    """Raises for those that H3 does not take, from their first frames alone."""
    media = [Medium(one, f"reference {number}", rate) for number, one in enumerate(given, 1)]
    _core.check_references([medium.kind for medium in media])
    for medium in media:
        if medium.kind != "audio" and max(medium.size) > _WIDEST_RATIO * min(medium.size):
            raise Error("{} is {}x{}, but a reference must be within 1:4 and 4:1".format(medium.name, *medium.size))
    return media


def read_reference(medium: Medium, frames: int, rule: list[int], short_side: int) -> _core.Media:
    """A picture gets `short_side`, and a clip the canvas of its own proportions. All are cut to the clip's length."""
    if medium.kind == "audio":
        return _with_sound(medium, None, frames)
    if medium.kind == "video":
        canvas = _core.choose_canvas(None, None, medium.size, rule)
        return _with_sound(medium, medium.frames(frames, canvas, as_reference=True), frames)
    scale = short_side / min(medium.size)
    width, height = (max(1, round(side * scale / rule[0])) * rule[0] for side in medium.size)
    return _core.Media(medium.frames(1, (width, height), as_reference=True), None)


def read_guide(medium: Medium, frames: int, canvas: Size) -> _core.Media:
    return _with_sound(medium, None if medium.kind == "audio" else medium.frames(frames, canvas), frames)


def _with_sound(medium: Medium, shown: Any, frames: int) -> _core.Media:
    sound = medium.sound(frames / FRAMES_PER_SECOND)
    if shown is None and sound is None:
        raise Error(f"{medium.name} has neither frames nor sound")
    return _core.Media(shown, sound)
