"""All that a clip is made from beside its prompt, read and put on its canvas."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from halfbyte import _core
from halfbyte._core import FRAMES_PER_SECOND, Error
from halfbyte._video import keyframes, outputs
from halfbyte._video.parts import Found

if TYPE_CHECKING:
    from halfbyte._media.medium import Medium
    from halfbyte._video.edits import Earlier

TRAINED_FRAMES = range(124, 363)
USUAL_OVERLAP = 22
_STILL_FRAMES = 5
_RANGES = {
    "overlap": (Integral, 1, TRAINED_FRAMES[-1]),
    "strength": (Real, 0, 1),
    "reference_size": (Integral, 32, 4096),
}
MODIFIERS = {"overlap": "extend", "reference_size": "references", "strength": "source"}
"""Each applies only beside that option."""
_NEEDS = MODIFIERS | {"mask": "source", "mask_frames": "source"}
_NOT_WHEN_EXTENDING = ("source", "soundtrack", "first_frame")
_FLAGS = {"references": "--reference", "guides": "--guide"}


class InputOptions(TypedDict, total=False):
    """See `H3Pipeline.video`."""

    first_frame: keyframes.Picture | None
    last_frame: keyframes.Picture | None
    references: Sequence[Any] | None
    reference_size: int | None
    guides: Sequence[tuple[Any, int]] | None
    soundtrack: Any
    source: Any
    strength: float | None
    mask: Any
    mask_frames: tuple[int, int] | None
    extend: Any
    overlap: int | None


@dataclass
class Inputs:
    native: _core.ClipInputs
    size: dict[str, int]  # the width, the height and the frames to sample
    paths: list[str]
    length: int | None = None  # of the result, if it ends before the sampled frames do
    earlier: "Earlier | None" = None
    shows_last: bool = False  # in a still, since the first frame is given
    notes: list[str] = field(default_factory=list)


def check(options: Mapping[str, Any]) -> None:
    """Raises for the mistakes that show without a model."""
    given = _given(options)
    for key, needed in _NEEDS.items():
        if key in given and needed not in given:
            raise Error(f"{_flag(key)} needs {_flag(needed)}")
    for key in _NOT_WHEN_EXTENDING:
        if key in given and "extend" in given:
            raise Error(f"--extend starts from the end of its clip, so {_flag(key)} cannot apply")
    for key, (kind, least, most) in _RANGES.items():
        if key in given and not (isinstance(given[key], kind) and least <= given[key] <= most):
            raise Error(f"{_flag(key)} must be from {least} to {most}, not {given[key]!r}")
    if "mask_frames" in given and not _is_pair(given["mask_frames"], Integral):
        raise Error("mask_frames must be a pair of the first frame and the last")
    for key in _FLAGS.keys() & given.keys():
        if not isinstance(given[key], list | tuple):
            raise Error(f"{key} must be a list")
    if not all(_is_pair(one, object) for one in given.get("guides", ())):
        raise Error("each of guides must be a pair of a picture, a clip or a sound, and its first frame")
    for path in paths_in(given):
        if not os.path.exists(path):  # noqa: PTH110 (never raises)
            raise Error(f"{path}: no such file")
    if "references" in given:
        from halfbyte._video.references import open_references

        open_references(given["references"], 0)


def read(options: Mapping[str, Any], found: Found, decoder: _core.Pipeline, *, is_still: bool) -> Inputs:
    """`options` have passed `check`."""
    return _Reader(_given(options), found, decoder, is_still).read()


def _flag(key: str) -> str:
    return _FLAGS.get(key, "--" + key.replace("_", "-"))


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if value is not None and not _is_empty_list(value)}


def _is_pair(value: object, first: type) -> bool:
    is_two = isinstance(value, list | tuple) and len(value) == 2
    return is_two and isinstance(value[0], first) and isinstance(value[1], Integral)  # type: ignore[index]


def _is_empty_list(value: object) -> bool:
    return isinstance(value, list | tuple) and not value


def paths_in(options: Mapping[str, Any]) -> Iterator[str]:
    given = _given(options)
    media = [given.get(key) for key in ("first_frame", "last_frame", "soundtrack", "source", "mask", "extend")]
    for medium in [*media, *given.get("references", ()), *(guide for guide, _ in given.get("guides", ()))]:
        if isinstance(medium, str | os.PathLike):
            yield os.path.expanduser(medium)  # noqa: PTH111 (never raises)


class _Reader:
    """Pillow, av and NumPy take a noticeable time to import, so each step imports what it needs."""

    def __init__(self, given: dict[str, Any], found: Found, decoder: _core.Pipeline, is_still: bool) -> None:
        self._given, self._found, self._decoder, self._is_still = given, found, decoder, is_still
        self._inputs = Inputs(_core.ClipInputs(), {}, list(paths_in(given)))
        self._native = self._inputs.native
        self._sides = given.get("width"), given.get("height")
        self._frames: int | None = given.get("frames")

    def read(self) -> Inputs:
        given, usual_frames = self._given, _STILL_FRAMES if self._is_still else _core.SampleRequest().frames
        self._native.strength = given.get("strength")
        guides = [
            (self._open(guide, f"guide {n}"), frame) for n, (guide, frame) in enumerate(given.get("guides", ()), 1)
        ]
        start = next((self._open(given[key], _flag(key)) for key in ("source", "extend") if key in given), None)
        start = start and self._unless_latents(start)
        self._read_keyframes(start, [guide for guide, _ in guides])
        if start and "source" in given:
            self._read_source(start)
        if "soundtrack" in given:
            self._read_soundtrack()
        self._frames = _core.align_frames(self._frames or usual_frames)
        if start and "extend" in given:
            self._read_end(start, self._frames)
        self._read_masks(self._frames)
        if guides or "references" in given:
            self._read_conditions(guides, self._frames)
        self._inputs.size = {"width": self._canvas[0], "height": self._canvas[1], "frames": self._frames}
        self._inputs.shows_last = "first_frame" in given or "extend" in given
        return self._inputs

    def _open(self, given: Any, what: str) -> "Medium":
        from halfbyte._media.medium import Medium

        return Medium(given, what, self._decoder.sample_rate)

    def _unless_latents(self, start: "Medium") -> "Medium | None":
        from halfbyte._video import edits

        if not edits.is_latents(start):
            return start
        if remark := outputs.part_of_clip(Path(start.name)):
            raise Error(f"{remark}; start from the clip itself")
        latents = _core.Latents(start.name)
        size = self._decoder.check(latents, start.name)
        self._sides = self._sides[0] or size["width"], self._sides[1] or size["height"]
        is_source = "source" in self._given
        self._native.set_latents(latents, None if is_source else self._given.get("overlap", USUAL_OVERLAP))
        self._frames = self._frames or (size["frames"] if is_source else None)
        return None

    def _read_keyframes(self, start: "Medium | None", guides: Sequence["Medium"]) -> None:
        """A clip to start from keeps its size if H3 can make that. Otherwise the first picture gives proportions."""
        grid, _, most_pixels = rule = self._found.canvas
        first, last = self._given.get("first_frame"), self._given.get("last_frame")
        if start and self._sides == (None, None) and math.prod(start.size) <= most_pixels:
            self._sides = start.size if start.size[0] % grid == start.size[1] % grid == 0 else self._sides
        shown = [guide for guide in guides if guide.kind != "audio" and first is None and last is None]
        if like := start or next(iter(shown), None):
            self._sides = _core.choose_canvas(*self._sides, like.size, rule)
        self._canvas, pictures = keyframes.put_on_canvas(first, last, *self._sides, rule)
        self._native.set_keyframes(*pictures)

    def _read_source(self, source: "Medium") -> None:
        from halfbyte._video import edits

        if source.kind == "image" and not self._is_still:
            raise Error(f"{source.name} is a picture: start a clip from it with --first-frame, or write a .png")
        most = _core.align_frames(self._frames or TRAINED_FRAMES[-1])
        length = self._inputs.length = edits.read_source(source, most, self._canvas, self._native)
        if self._frames and _core.align_frames(length) < most:
            raise Error(f"{source.name} has only {length} frames. Lower --frames, or go on from it with --extend")
        if "last_frame" in self._given and length != _core.align_frames(length):
            raise Error(f"--last-frame needs 17n + 5 frames, and {source.name} has {length}; use --guide FILE:-1")
        if self._frames is None and self._inputs.length == most:
            self._inputs.notes.append(f"H3 makes up to {most} frames, so no more of {source.name} is used")
        self._frames = self._frames or self._inputs.length

    def _read_soundtrack(self) -> None:
        track = self._open(self._given["soundtrack"], "the soundtrack")
        sound = track.sound(_core.align_frames(self._frames or TRAINED_FRAMES[-1]) / FRAMES_PER_SECOND + 0.1)
        if sound is None:
            raise Error(f"{track.name} has no sound")
        self._native.set_soundtrack(sound)
        length = math.ceil(sound.shape[1] * FRAMES_PER_SECOND / self._decoder.sample_rate)
        if self._frames is None and length > TRAINED_FRAMES[-1]:
            self._inputs.notes.append(f"H3 makes up to {TRAINED_FRAMES[-1]} frames, so {track.name} is cut there")
        self._frames = self._frames or min(length, TRAINED_FRAMES[-1])

    def _read_end(self, clip: "Medium", frames: int) -> None:
        from halfbyte._video import edits

        overlap, rate = self._given.get("overlap", USUAL_OVERLAP), self._decoder.sample_rate
        self._inputs.earlier = edits.read_end(clip, overlap, frames, self._canvas, rate, self._native)

    def _read_masks(self, frames: int) -> None:
        if "mask" in self._given:
            from halfbyte._video import masks

            self._native.set_mask(masks.read_mask(self._given["mask"], frames, self._canvas))
        if "mask_frames" in self._given:
            first, last = self._given["mask_frames"]
            self._require_frame(first, "--mask-frames")
            # The frames that only fill the source's last chunk follow its own last one.
            self._native.set_redone(first, frames if last + 1 >= (self._inputs.length or frames) else last + 1)

    def _require_frame(self, frame: int, what: str) -> int:
        """Counts from the start, or from the end of the frames that the result keeps."""
        length = self._inputs.length or self._frames or 0
        if not -length <= frame < length:
            raise Error(f"{what} starts at frame {frame}, but the clip has {length}, at 24 a second and counted from 0")
        return frame % length

    def _read_conditions(self, guides: Sequence[tuple["Medium", int]], frames: int) -> None:
        from halfbyte._video import references

        self._native.guides = [
            (references.read_guide(guide, frames, self._canvas), self._require_frame(frame, "a guide"))
            for guide, frame in guides
        ]
        side = self._given.get("reference_size", self._found.reference_side)
        self._native.references = [
            references.read_reference(medium, frames, self._found.canvas, side)
            for medium in references.open_references(self._given.get("references", ()), self._decoder.sample_rate)
        ]
