"""Clips and captions: checked whole, then encoded once into a cache that finds them by content."""

import hashlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import TypeVar

from halfbyte import __version__, _core
from halfbyte._calls import Array, Report
from halfbyte._cli import console
from halfbyte._cli.console import note
from halfbyte._cli.training import media
from halfbyte._cli.training.data import Source, printable
from halfbyte._cli.training.ranks import Ranks
from halfbyte._core import Error
from halfbyte._video.parts import Found
from halfbyte._video.tokens import PromptTokenizer

BLANK_PROMPT = " "
_MOST_FAULTS_SHOWN = 50
_MOST_READERS = 8  # each holds its clip twice, and some 30 frames at the file's own size
_MOST_KEPT_BYTES = 10**9

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Encoder:
    """An entry of the cache is named by a hash of all that decides it."""

    def __init__(
        self,
        found: Found,
        model: _core.H3Model,
        asked: _core.LoadOptions,
        settings: Report,
        cache: Path,
        ranks: Ranks,
    ) -> None:
        self._found, self._model, self._cache, self._ranks = found, model, cache, ranks
        self._tokenizer = PromptTokenizer(Path(found.paths["tokenizer"]))
        rate = _core.ClipEncoder(found.paths, model).sample_rate
        self._limits = media.Limits(settings["width"] * settings["height"], settings["frames"], rate)
        self._parts = {
            part: _core.fingerprint(part, path, str(cache), with_pictures=False, options=asked)
            for part, path in found.paths.items()
            if part != "tokenizer"
        }
        run = model.describe_run()
        how = (__version__, run.get("card", "cpu"), run["dtype"], run["kernels"])
        self._keys = {
            "clips": _digest((how, self._limits, self._parts["video_vae"], self._parts["audio_vae"])),
            "captions": _digest((how, self._parts["text_encoder"])),
        }
        self._sources: Sequence[Source] = []
        self._contents: list[str] = []  # a hash of each source's file
        self._tokens: dict[str, str] = {}  # a hash of each caption's tokens
        self._missing: dict[str, Source] = {}  # by content
        self._kept: dict[str, media.Media] = {}  # the first of those, as `check` read them
        self._kept_bytes = 0
        clip_bytes = 3 * self._limits.pixels * self._limits.frames
        self._readers = min(run["threads"], _MOST_READERS, max(1, _MOST_KEPT_BYTES // (2 * clip_bytes)))
        self._is_reading = False

    def check(self, sources: Sequence[Source], faults: list[str]) -> dict[str, str]:
        """Raises for all `faults` and unreadable files. Returns a digest of each part and of the data to train on."""
        self._sources = sources
        self._tokens[BLANK_PROMPT] = _digest(self._tokenizer(BLANK_PROMPT))
        with console.progress("checking") as progress, closing(self._ahead(self._examine, sources)) as examined:
            for done, (source, outcome) in enumerate(zip(sources, examined, strict=True)):
                progress(done, len(sources))
                try:
                    self._admit(source, *outcome.result())
                except (Error, OSError) as error:
                    faults.append(printable(error))
        if faults:
            more = [f"and {len(faults) - _MOST_FAULTS_SHOWN} more"] * (len(faults) > _MOST_FAULTS_SHOWN)
            raise Error("\n  ".join(["the data cannot be used:", *faults[:_MOST_FAULTS_SHOWN], *more]))
        trained = [index for index, source in enumerate(sources) if not source.is_held_out]
        return {
            "clips": _digest([self._contents[index] for index in trained]),
            "captions": _digest([sources[index].caption for index in trained]),
            "tokenizer": _digest([self._tokens[sources[index].caption] for index in trained]),
            **self._parts,
        }

    def encode(self) -> tuple[list[_core.TrainExample], Array]:
        """The examples that `check` passed, and the blank prompt's rows."""
        note(f"{len(self._sources)} clips and stills, {len(self._missing)} to encode; the cache is {self._cache}")
        clips = list(self._missing.items())
        if self._ranks.count > 1:
            # Each takes a share. Ranks on another machine with a cache of its own then make up the rest.
            self._ranks.wait_for_all()
            self._encode_clips(clips[self._ranks.rank :: self._ranks.count])
            if self._ranks.is_first:
                self._encode_captions()
            self._ranks.wait_for_all()
        self._encode_clips(clips)
        self._kept.clear()
        self._encode_captions()
        examples = [
            _core.TrainExample(
                source.name, self._place("clips", content), self._caption_place(source.caption), source.is_held_out
            )
            for content, source in zip(self._contents, self._sources, strict=True)
        ]
        return examples, _core.read_caption(self._caption_place(BLANK_PROMPT))

    def _ahead(
        self, work: Callable[[_Item], _Result], items: Iterable[_Item]
    ) -> Generator[Future[_Result], None, None]:
        """In order, with the next few under way."""
        self._is_reading = True
        pool, started = ThreadPoolExecutor(self._readers), deque[Future[_Result]]()
        try:
            for item in items:
                started.append(pool.submit(work, item))
                if len(started) > self._readers:
                    yield started.popleft()
            yield from started
        finally:
            self._is_reading = False
            pool.shutdown(cancel_futures=True)

    def _examine(self, source: Source) -> tuple[str, media.Media | None]:
        """Its content's hash, and the clip unless the cache has it."""
        content = _content_of(source.path)
        if _core.is_encoded(self._place("clips", content)):
            return content, None
        return content, self._read(content, source)

    def _admit(self, source: Source, content: str, clip: media.Media | None) -> None:
        self._contents.append(content)
        if source.caption not in self._tokens:
            self._tokens[source.caption] = _digest(self._tokenizer(source.caption))
        if clip is None or content in self._missing:
            return
        self._missing[content] = source
        self._kept_bytes += clip.frames.nbytes
        if self._kept_bytes <= _MOST_KEPT_BYTES:
            self._kept[content] = clip

    def _read(self, content: str, source: Source) -> media.Media:
        if content in self._kept:
            return self._kept[content]
        clip = media.read(source.path, self._limits, lambda: self._is_reading)
        if _content_of(source.path) != content:
            raise Error(f"{source.name} has changed since it was checked; start the run again")
        return clip

    def _place(self, kind: str, content: str) -> str:
        """In one of 256 folders, because writing a file lists its folder."""
        name = _digest((self._keys[kind], content))
        return f"{self._cache}/{kind}/{name[:2]}/{name[2:]}.safetensors"

    def _caption_place(self, caption: str) -> str:
        return self._place("captions", self._tokens[caption])

    def _encode_clips(self, work: Sequence[tuple[str, Source]]) -> None:
        encoder = _core.ClipEncoder(self._found.paths, self._model)
        work = [(content, source) for content, source in work if not _core.is_encoded(self._place("clips", content))]
        reading = self._ahead(lambda pair: self._read(*pair), work)
        with console.progress("encoding clips") as progress, closing(reading) as clips:
            for done, ((content, source), read) in enumerate(zip(work, clips, strict=True)):
                progress(done, len(work))
                clip = read.result()
                try:
                    encoder.encode(clip.frames, clip.sound, self._place("clips", content), None)
                except Error as error:
                    raise Error(f"{source.name}: {error}") from None

    def _encode_captions(self) -> None:
        places = {self._caption_place(caption): caption for caption in self._tokens}
        missing = {place: caption for place, caption in places.items() if not _core.is_encoded(place)}
        with console.progress("encoding captions") as progress:
            _core.encode_captions(self._found.paths, self._model, missing, self._tokenizer, progress)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


def _content_of(path: Path) -> str:
    if not path.is_file():
        raise Error(f"{path} is not a regular file")
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
