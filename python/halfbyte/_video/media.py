"""Frames and samples to files: H.264 and AAC in an mp4, a Y4M beside a WAV, or one frame as a PNG."""

import importlib
import io
import json
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import Any

from halfbyte import _core
from halfbyte._calls import Array
from halfbyte._core import FRAMES_PER_SECOND, Error

SUFFIXES = (".mp4", ".y4m", ".png")
Sink = Callable[[Array], None]
Waveform = Callable[[], Array]  # asked for only once frames have come

_DISCLOSURE = "Machine-generated with MiniMax H3, by halfbyte"
_H264_ENCODERS = {"libx264": {"crf": "14", "preset": "veryfast"}, "libopenh264": {"b": "12M"}}
_BT709, _BT601, _LIMITED_RANGE = 1, 5, 1  # libav's numbers
_CHUNKS_WAITING = 2


@dataclass(frozen=True)
class Shape:
    width: int
    height: int
    sample_rate: int


def check(path: Path, shape: Shape, inputs: Sequence[str]) -> None:
    """Raises now if `writing` could not make this file later, or would replace one of `inputs`."""
    if path.suffix.lower() not in SUFFIXES:
        raise Error(f"{path} must end in .mp4, in .y4m for raw frames beside a .wav, or in .png for a still")
    _core.require_writable(str(path), inputs)
    if _is_raw(path):
        _core.require_writable(str(path.with_suffix(".wav")), inputs)
    elif not is_still(path):
        _try_encoders(shape)


def warm_up() -> None:
    """Imports what `writing` needs, which takes a noticeable time."""
    for name in ("numpy", "halfbyte._media.filters"):
        importlib.import_module(name)


@contextmanager
def writing(path: Path, shape: Shape, waveform: Waveform, settings: Mapping[str, Any]) -> Iterator[Sink]:
    """Gives a sink for runs of frames, uint8 [count, height, width, 3], which a thread encodes while the next are made.

    The file appears whole when the block ends, and not at all if it raises.
    """
    with ExitStack() as stack:
        target = stack.enter_context(staged(path))
        if _is_raw(path):
            sound = stack.enter_context(staged(path.with_suffix(".wav")))
            tracks = stack.enter_context(_raw(target, sound, shape, waveform, settings, str(path)))
        else:
            tracks = stack.enter_context(_mp4(target, shape, waveform, settings, str(path)))
        encoder = stack.enter_context(ThreadPoolExecutor(1))
        waiting: deque[Future[None]] = deque()

        def submit(frames: Array) -> None:
            waiting.append(encoder.submit(tracks.write, frames))
            if len(waiting) > _CHUNKS_WAITING:
                waiting.popleft().result()

        yield submit
        for chunk in waiting:
            chunk.result()
        tracks.finish()


@contextmanager
def writing_still(path: Path, settings: Mapping[str, Any], *, shows_last: bool) -> Iterator[Sink]:
    """As `writing`, but only the first frame is kept, or the last."""
    from PIL import Image, PngImagePlugin

    ends: list[Array] = []
    yield lambda frames: ends.append(frames[-1 if shows_last else 0].copy())
    text = PngImagePlugin.PngInfo()
    for key, value in _tags(settings).items():
        text.add_text(key.title(), value)
    with staged(path) as target:
        Image.fromarray(ends[-1 if shows_last else 0]).save(target, "PNG", pnginfo=text)


def is_still(path: Path) -> bool:
    return path.suffix.lower() == ".png"


def _is_raw(path: Path) -> bool:
    return path.suffix.lower() == ".y4m"


@contextmanager
def staged(path: Path) -> Iterator[str]:
    """Gives a temporary name, whose file becomes `path` unless the block raises."""
    file = _core.StagedFile(str(path))
    try:
        yield file.path
        file.publish()
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        file.discard()


@cache
def _try_encoders(shape: Shape) -> None:
    name = f"an mp4 of {shape.width}x{shape.height}"
    with _mp4(io.BytesIO(), shape, list, {}, name):
        pass


@contextmanager
def _container(target: str | io.BytesIO, kind: str, name: str, **options: str) -> Iterator[Any]:
    import av

    try:
        with av.open(target, "w", format=kind, options=options) as container:
            yield container
    except av.FFmpegError as error:
        raise Error(f"cannot write {name}: {error.strerror}") from None


def _tags(settings: Mapping[str, Any]) -> dict[str, str]:
    return {"description": _DISCLOSURE, "comment": json.dumps(settings, sort_keys=True)}


@contextmanager
def _mp4(
    target: str | io.BytesIO, shape: Shape, waveform: Waveform, settings: Mapping[str, Any], name: str
) -> Iterator["_Tracks"]:
    import av

    codec = next((codec for codec in _H264_ENCODERS if codec in av.codecs_available), None)
    if codec is None:
        raise Error("this build of av has no H.264 encoder; install its wheel from PyPI, or write a .y4m and a .wav")
    # Moving the index to the front lets a browser start playing early, and needs a file.
    options = {"movflags": "+faststart"} if isinstance(target, str) else {}
    with _container(target, "mp4", name, **options) as container:
        container.metadata.update(_tags(settings))
        video = container.add_stream(codec, rate=FRAMES_PER_SECOND, options=dict(_H264_ENCODERS[codec]))
        picture = video.codec_context
        picture.colorspace = picture.color_primaries = picture.color_trc = _BT709
        picture.thread_type = "AUTO"
        audio = container.add_stream("aac", rate=shape.sample_rate, layout="stereo", bit_rate=192_000)
        yield _Tracks(video, audio, shape, waveform)


@contextmanager
def _raw(
    frames: str, sound: str, shape: Shape, waveform: Waveform, settings: Mapping[str, Any], name: str
) -> Iterator["_Tracks"]:
    with _container(frames, "yuv4mpegpipe", name) as y4m, _container(sound, "wav", name) as wav:
        wav.metadata.update(_tags(settings))
        video = y4m.add_stream("rawvideo", rate=FRAMES_PER_SECOND)
        video.codec_context.colorspace = _BT601  # which readers take, since the format cannot name its matrix
        yield _Tracks(video, wav.add_stream("pcm_f32le", rate=shape.sample_rate, layout="stereo"), shape, waveform)


class _Tracks:
    """Both tracks start at 0. The sound follows the frames run by run, so that a file interleaves them."""

    def __init__(self, video: Any, audio: Any, shape: Shape, waveform: Waveform) -> None:
        self._video, self._audio, self._waveform = video, audio, waveform
        self._rate = shape.sample_rate
        self._frames = self._samples = 0
        picture = video.codec_context
        picture.width, picture.height, picture.sample_aspect_ratio = shape.width, shape.height, Fraction(1)
        picture.pix_fmt, picture.color_range = "yuv420p", _LIMITED_RANGE
        for track in (video, audio):
            track.container.start_encoding()

    def write(self, frames: Array) -> None:
        import av

        from halfbyte._media import filters

        pictures = [av.VideoFrame.from_ndarray(rgb, format="rgb24") for rgb in frames]
        for picture in pictures:
            picture.pts, picture.time_base = self._frames, Fraction(1, FRAMES_PER_SECOND)
            self._frames += 1
        colours = f"out_color_matrix={int(self._video.codec_context.colorspace)}:out_range=limited"
        for picture in filters.apply(pictures, [f"scale={colours}:flags=area+accurate_rnd", "format=yuv420p"], 0):
            self._video.container.mux(self._video.encode(picture))
        self._write_sound(self._frames * self._rate // FRAMES_PER_SECOND)

    def finish(self) -> None:
        self._write_sound(self._waveform().shape[1])
        for track in (self._video, self._audio):
            track.container.mux(track.encode(None))

    def _write_sound(self, end: int) -> None:
        import av

        samples = self._waveform()[:, self._samples : end].copy()
        if samples.size:
            frame = av.AudioFrame.from_ndarray(samples, format="fltp", layout="stereo")
            frame.sample_rate, frame.pts, frame.time_base = self._rate, self._samples, Fraction(1, self._rate)
            self._audio.container.mux(self._audio.encode(frame))
            self._samples += samples.shape[1]
