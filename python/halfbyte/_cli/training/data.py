"""A folder of clips and stills with captions."""

import os
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from halfbyte._cli.console import note
from halfbyte._core import Error
from halfbyte._text import read_text

_USUAL_SUFFIXES = re.compile(r"\.(mp4|mov|m4v|mkv|webm|avi|mpe?g|gif|png|jpe?g|webp|bmp|tiff?|avif)", re.IGNORECASE)
# These count only where a caption has no other file: they are often the originals that the usual ones were made from.
_OTHER_SUFFIXES = re.compile(
    r"\.(m?ts|m2ts|vob|flv|wmv|3gp|ogv|mxf|dv|y4m|apng|jfif|jpe|jp2|tga|ppm|pgm|hei[cf]|jxl|exr)", re.IGNORECASE
)


@dataclass
class Source:
    path: Path
    name: str  # within its folder
    caption: str
    is_held_out: bool


def list_sources(trained: Path, held_out: Path | None, faults: list[str]) -> list[Source]:
    """Subfolders count, linked ones too, and hidden files do not. What is wrong with a caption goes to `faults`.

    If either folder lies in the other, it is no part of that one.
    """
    sources = _sources_in(trained, held_out, faults, held_out=False)
    return sources + (_sources_in(held_out, trained, faults, held_out=True) if held_out else [])


def _sources_in(folder: Path, other: Path | None, faults: list[str], *, held_out: bool) -> list[Source]:
    if not folder.is_dir():
        raise Error(f"{folder} is not a folder of clips")
    files = sorted(_files_under(folder, other, faults))
    captions = {path.with_suffix(""): path for path in files if path.suffix.lower() == ".txt"}
    paths = [path for path in files if _USUAL_SUFFIXES.fullmatch(path.suffix)]
    spare = captions.keys() - {path.with_suffix("") for path in paths}
    if spare:
        others = [path for path in files if _OTHER_SUFFIXES.fullmatch(path.suffix) and path.with_suffix("") in spare]
        paths = sorted(paths + others)
        spare -= {path.with_suffix("") for path in others}
    if not paths:
        raise Error(f"{folder} holds no clip or still: expected files such as a.mp4 or a.png, each with an a.txt")
    for stem in sorted(spare):
        note(f"warning: {printable(captions[stem])} is the caption of no clip or still that can be read")
    sources = []
    for path in paths:
        try:
            caption = _read_caption(path, captions.get(path.with_suffix("")))
        except (Error, OSError) as error:
            faults.append(printable(error))
            caption = ""
        sources.append(Source(path, printable(path.relative_to(folder)), caption, held_out))
    return sources


def _files_under(root: Path, left_out: Path | None, faults: list[str]) -> Iterator[Path]:
    """Each folder is read once, under its own name if it has one in `root`. Links to folders above are not followed."""
    folders, seen = deque([root]), {*root.resolve().parents}
    if left_out and left_out.resolve() != root.resolve():
        seen.add(left_out.resolve())
    while folders:
        folder = folders.popleft()
        if (real := folder.resolve()) in seen:
            continue
        seen.add(real)
        for path in sorted(path for path in folder.iterdir() if not path.name.startswith(".")):
            if path.is_dir():
                (folders.append if path.is_symlink() else folders.appendleft)(path)
            elif path.exists():
                yield path
            else:
                faults.append(printable(f"{path} is a link to {path.readlink()}, which does not exist"))


def printable(name: object) -> str:
    return os.fsencode(str(name)).decode(errors="backslashreplace")


def _read_caption(clip: Path, path: Path | None) -> str:
    if path is None:
        raise Error(f"{clip} has no caption: write one in {clip.with_suffix('.txt').name}")
    caption = read_text(path).strip()
    if not caption:
        raise Error(f"{path} is empty")
    return caption
