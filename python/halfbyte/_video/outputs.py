"""Where clips go. A file that the user did not name is replaced only by the same thing, and skipped only if it is."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from halfbyte import _core
from halfbyte._core import Error
from halfbyte._video import media

LATENTS_SUFFIX = ".latents.safetensors"
Identity = tuple[str, str]
"""A clip's `fingerprint`, of all that decides its latents, and its `vae_fingerprint`."""


def digest(value: object) -> str:
    """The prefix keeps it a string in the metadata of latents, which is read as JSON where it can be."""
    return "sha256:" + hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def identity_in(settings: Mapping[str, Any]) -> Identity:
    return str(settings.get("fingerprint")), str(settings.get("vae_fingerprint"))


def _tagged_settings(path: Path) -> dict[str, Any]:
    """What we wrote into an mp4, a WAV or a PNG. Empty for any other file."""
    import av
    from PIL import Image

    if not path.is_file():
        return {}
    try:
        if media.is_still(path):
            with Image.open(path) as image:
                settings = json.loads(image.info.get("Comment", ""))
        else:
            with path.open("rb") as file, av.open(file, "r", format="wav" if path.suffix == ".wav" else "mp4") as clip:
                settings = json.loads(clip.metadata.get("comment", ""))
    except (av.FFmpegError, OSError, ValueError, RecursionError, Image.DecompressionBombError):
        return {}
    return settings if isinstance(settings, dict) and "video_vae" in settings else {}


def _sound_path(output: Path) -> Path | None:
    return output.with_suffix(".wav") if output.suffix.lower() == ".y4m" else None


def identity_of(clip: Path) -> Identity | None:
    """None if there is no such clip. A Y4M cannot hold tags, so its WAV speaks for it."""
    return identity_in(_tagged_settings(_sound_path(clip) or clip)) if clip.is_file() else None


def _has_foreign_sound(output: Path) -> bool:
    sound = _sound_path(output)
    return sound is not None and sound.exists() and not (output.exists() and _tagged_settings(sound))


def require_own_sound(output: Path) -> None:
    if _has_foreign_sound(output):
        raise Error(
            f"{_sound_path(output)} would be replaced by the sound of {output}, and is not that of an earlier clip of "
            "this name; move it, or choose another output"
        )


def latents_path(output: Path, only_if: Identity | None = None) -> Path:
    """NAME.latents.safetensors, or a longer name if that holds something else than an earlier run's for `output`.

    With `only_if`, the latents of any other clip are kept too.
    """
    usual = Path(f"{output}{LATENTS_SUFFIX}") if media.is_still(output) else output.with_suffix(LATENTS_SUFFIX)
    if not usual.exists():
        return usual
    try:
        settings = _core.read_settings(str(usual))
    except Error:
        settings = {}
    if only_if is not None:
        is_same = settings.get("fingerprint") == only_if[0]
        return usual if is_same else _marked(output, only_if).with_suffix(LATENTS_SUFFIX)
    twin = output.with_suffix(".mp4" if _sound_path(output) else ".y4m")
    return usual if "prompt" in settings and not twin.exists() else Path(f"{output}{LATENTS_SUFFIX}")


def part_of_clip(latents: Path) -> str:
    """A remark, if the clip that was saved beside them has other frames than they do."""
    settings = _core.read_settings(str(latents))
    if "clip_frames" not in settings:
        return ""
    return (
        f"{latents} holds the {settings['frames']} frames that were sampled, not its clip's {settings['clip_frames']}"
    )


def require_apart(outputs: Iterable[Path], inputs: Iterable[str]) -> None:
    """For a batch, whose entries all read their files before any is written."""
    read = set(map(os.path.realpath, inputs))
    for output in outputs:
        for path in (output, _sound_path(output), output.with_suffix(LATENTS_SUFFIX), f"{output}{LATENTS_SUFFIX}"):
            if path is not None and os.path.realpath(path) in read:
                raise Error(f"{path} is an input of this batch, and an output; rename it, or use two runs")


@dataclass
class Batch:
    """The clips of a file of prompts: `-o` is their folder, or a name that is numbered."""

    output: Path
    is_pattern: bool

    def path(self, name: str, *, is_still: bool = False) -> Path:
        path = self.output.with_stem(f"{self.output.stem}-{name}") if self.is_pattern else self.output / f"{name}.mp4"
        return path.with_suffix(".png") if is_still else path

    def claim(self, identity: Identity, numbered: Path) -> Path | None:
        """Such a clip that no other entry has claimed, under any number: lines move when a file is edited."""
        if not (clips := self._finished.get(identity)):
            return None
        return clips.pop(clips.index(numbered) if numbered in clips else 0)

    @cached_property
    def _finished(self) -> dict[Identity | None, list[Path]]:
        bare = self.path("0")
        finished: dict[Identity | None, list[Path]] = {}
        for clip in sorted(bare.parent.iterdir()) if bare.parent.is_dir() else ():
            if clip.name.startswith(bare.stem[:-1]) and clip.suffix == bare.suffix:
                finished.setdefault(identity_of(clip), []).append(clip)
        return finished


def unused_path(numbered: Path, identity: Identity) -> Path:
    """`numbered`, unless something else is there. The other name depends on the clip alone, so ranks need not talk."""
    path = numbered
    while (path.exists() or _has_foreign_sound(path)) and identity_of(path) != identity:
        path = _marked(path, identity)
    return path


def _marked(path: Path, identity: Identity) -> Path:
    return path.with_stem(f"{path.stem}-{digest(identity)[-8:]}")
