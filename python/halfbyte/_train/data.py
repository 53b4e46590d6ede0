"""A folder of clips and stills with captions: checked whole, then encoded once."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from halfbyte import __version__, _console, _core
from halfbyte._calls import Array, Report
from halfbyte._console import note
from halfbyte._core import Error
from halfbyte._text import read_text
from halfbyte._train import media
from halfbyte._train.ranks import Ranks
from halfbyte._video.parts import Found
from halfbyte._video.tokens import PromptTokenizer

BLANK_PROMPT = " "
_MOST_FAULTS_SHOWN = 50
_SUFFIXES = {f".{kind}" for kind in "mp4 mov m4v mkv webm avi mpg mpeg gif png jpg jpeg webp bmp tif tiff avif".split()}


@dataclass
class Source:
    path: Path
    name: str  # within its folder
    caption: str
    is_held_out: bool


def list_sources(folder: Path, faults: list[str], *, held_out: bool) -> list[Source]:
    """Subfolders count, and hidden files do not. What is wrong with a caption goes to `faults`."""
    if not folder.is_dir():
        raise Error(f"{folder} is not a folder of clips")
    files = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    captions = {path.with_suffix(""): path for path in sorted(files) if path.suffix.lower() == ".txt"}
    paths = sorted(path for path in files if path.suffix.lower() in _SUFFIXES)
    if not paths:
        raise Error(f"{folder} holds no clip or still: expected files such as a.mp4 or a.png, each with an a.txt")
    for stem in sorted(captions.keys() - {path.with_suffix("") for path in paths}):
        note(f"warning: {_printable(captions[stem])} is the caption of no clip or still that can be read")
    sources = []
    for path in paths:
        try:
            caption = _read_caption(path, captions.get(path.with_suffix("")))
        except (Error, OSError) as error:
            faults.append(_printable(error))
            caption = ""
        sources.append(Source(path, _printable(path.relative_to(folder)), caption, held_out))
    return sources


def _printable(name: object) -> str:
    return os.fsencode(str(name)).decode(errors="backslashreplace")


def _read_caption(clip: Path, path: Path | None) -> str:
    if path is None:
        raise Error(f"{clip} has no caption: write one in {clip.with_suffix('.txt').name}")
    caption = read_text(path).strip()
    if not caption:
        raise Error(f"{path} is empty")
    return caption


class Encoder:
    """Latents are cached under a hash of the file's content and of all else that decides them."""

    def __init__(self, found: Found, model: _core.H3Model, settings: Report, cache: Path, ranks: Ranks) -> None:
        self._found, self._model, self._cache, self._ranks = found, model, cache, ranks
        self._tokenizer = PromptTokenizer(Path(found.paths["tokenizer"]))
        rate = _core.ClipEncoder(found.paths, model).sample_rate
        self._limits = media.Limits(settings["width"] * settings["height"], settings["frames"], rate)
        vaes = [_identity(Path(found.paths[part])) for part in ("video_vae", "audio_vae")]
        self._identity = repr((__version__, self._limits, vaes))

    def encode(self, sources: Sequence[Source], faults: list[str]) -> tuple[list[_core.TrainExample], Array]:
        """The examples and the blank prompt's rows. Raises for all `faults` and unreadable files before it encodes."""
        places = self._check(sources, faults)
        missing = {place: source for place, source in zip(places, sources, strict=True) if not _is_cached(place)}
        note(f"{len(sources)} clips and stills, {len(missing)} to encode; the cache is {self._cache}")
        captions = list(dict.fromkeys([BLANK_PROMPT, *(source.caption for source in sources)]))
        if self._ranks.count > 1:
            # Each takes a share. Ranks on another machine with a cache of its own then make up the rest.
            self._ranks.wait_for_all()
            self._encode_clips(list(missing.items())[self._ranks.rank :: self._ranks.count])
            if self._ranks.is_first:
                self._encode_captions(captions)
            self._ranks.wait_for_all()
        self._encode_clips([(place, source) for place, source in missing.items() if not _is_cached(place)])
        texts = dict(zip(captions, self._encode_captions(captions), strict=True))
        examples = [
            _core.read_train_example(source.name, str(place), texts[source.caption], source.is_held_out)
            for place, source in zip(places, sources, strict=True)
        ]
        return examples, texts[BLANK_PROMPT]

    def _check(self, sources: Sequence[Source], faults: list[str]) -> list[Path]:
        places = []
        with _console.progress("checking") as progress:
            for done, source in enumerate(sources):
                progress(done, len(sources))
                try:
                    places.append(self._place_of(source.path))
                    if not _is_cached(places[-1]):
                        media.read(source.path, self._limits)
                except (Error, OSError) as error:
                    faults.append(_printable(error))
        if faults:
            more = [f"and {len(faults) - _MOST_FAULTS_SHOWN} more"] * (len(faults) > _MOST_FAULTS_SHOWN)
            raise Error("\n  ".join(["the data cannot be used:", *faults[:_MOST_FAULTS_SHOWN], *more]))
        return places

    def _place_of(self, path: Path) -> Path:
        if not path.is_file():
            raise Error(f"{path} is not a regular file")
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        digest.update(self._identity.encode())
        return self._cache / "clips" / f"{digest.hexdigest()[:32]}.safetensors"

    def _encode_clips(self, work: Sequence[tuple[Path, Source]]) -> None:
        encoder = _core.ClipEncoder(self._found.paths, self._model)
        with _console.progress("encoding clips") as progress:
            for done, (place, source) in enumerate(work):
                progress(done, len(work))
                clip = media.read(source.path, self._limits)
                try:
                    encoder.encode(clip.frames, clip.sound, str(place), None)
                except Error as error:
                    raise Error(f"{source.name}: {error}") from None

    def _encode_captions(self, captions: list[str]) -> list[Array]:
        with _console.progress("encoding captions") as progress:
            folder = str(self._cache / "prompts")
            return _core.encode_captions(self._found.paths, self._model, folder, captions, self._tokenizer, progress)


def _identity(path: Path) -> list[tuple[str, int, int]]:
    """Hashing a VAE's gigabytes would slow every start."""
    files = sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]
    return [(file.name, file.stat().st_size, int(file.stat().st_mtime)) for file in files]


def _is_cached(place: Path) -> bool:
    try:
        _core.read_train_example("", str(place), None, False)
    except Error:
        return False
    return True
