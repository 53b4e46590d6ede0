"""Frames and samples to files: H.264 and AAC in an mp4, or a Y4M beside a WAV."""

import io
import json
import struct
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

SUFFIXES = (".mp4", ".y4m")
Sink = Callable[[Array], None]

_DISCLOSURE = "Machine-generated with MiniMax H3, by halfbyte"
_H264_ENCODERS = {"libx264": {"crf": "17", "preset": "fast"}, "libopenh264": {"b": "12M"}}
_BT709 = _LIMITED_RANGE = 1  # FFmpeg's numbers
_CHUNKS_WAITING = 2


@dataclass(frozen=True)
class Shape:
    width: int
    height: int
    sample_rate: int


def check(path: Path, shape: Shape, inputs: Sequence[str]) -> None:
    """Raises now if `writing` could not make this file later, or would replace one of `inputs`."""
    if path.suffix.lower() not in SUFFIXES:
        raise Error(f"{path} must end in .mp4, or in .y4m for raw frames beside a .wav")
    _core.require_writable(str(path), inputs)
    if _is_raw(path):
        _core.require_writable(str(path.with_suffix(".wav")), inputs)
    else:
        _try_encoders(shape)


@contextmanager
def writing(path: Path, shape: Shape, waveform: Array, settings: Mapping[str, Any]) -> Iterator[Sink]:
    """Gives a sink for runs of frames, uint8 [count, height, width, 3], which a thread encodes while the next are made.

    The file appears whole when the block ends, and not at all if it raises.
    """
    with ExitStack() as stack:
        target = stack.enter_context(_staged(path))
        if _is_raw(path):
            Path(stack.enter_context(_staged(path.with_suffix(".wav")))).write_bytes(_wav(waveform, shape.sample_rate))
            write = stack.enter_context(_y4m(target, shape))
        else:
            write = stack.enter_context(_mp4(target, shape, waveform, settings, str(path)))
        encoder = stack.enter_context(ThreadPoolExecutor(1))
        waiting: deque[Future[None]] = deque()

        def submit(frames: Array) -> None:
            waiting.append(encoder.submit(write, frames))
            if len(waiting) > _CHUNKS_WAITING:
                waiting.popleft().result()

        yield submit
        for chunk in waiting:
            chunk.result()


def _is_raw(path: Path) -> bool:
    return path.suffix.lower() == ".y4m"


@contextmanager
def _staged(path: Path) -> Iterator[str]:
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
    import numpy as np

    with _mp4(io.BytesIO(), shape, np.zeros((2, 0), np.float32), {}, f"an mp4 of {shape.width}x{shape.height}"):
        pass


def _import_av() -> Any:
    try:
        import av
    except ImportError as error:
        raise Error(f"an mp4 needs the package av ({error}); `pip install av`, or write a .y4m and a .wav") from None
    return av


@contextmanager
def _mp4(
    target: str | io.BytesIO, shape: Shape, waveform: Array, settings: Mapping[str, Any], name: str
) -> Iterator[Sink]:
    av = _import_av()
    codec = next((codec for codec in _H264_ENCODERS if codec in av.codecs_available), None)
    if codec is None:
        raise Error("this build of av has no H.264 encoder; install its wheel from PyPI, or write a .y4m and a .wav")
    # Moving the index to the front lets a browser start playing early, and needs a file.
    options = {"movflags": "+faststart"} if isinstance(target, str) else {}
    try:
        with av.open(target, "w", format="mp4", options=options) as container:
            container.metadata.update(description=_DISCLOSURE, comment=json.dumps(settings))
            tracks = _Tracks(av, container, codec, shape, waveform)
            yield tracks.write
            tracks.finish()
    except av.FFmpegError as error:
        raise Error(f"cannot write {name}: {error}") from None


class _Tracks:
    """Both tracks start at 0. The sound follows the frames run by run, so that the file interleaves them."""

    def __init__(self, av: Any, container: Any, codec: str, shape: Shape, waveform: Array) -> None:
        self._av, self._container, self._waveform = av, container, waveform
        self._rate = shape.sample_rate
        self._frames = self._samples = 0
        self._video = container.add_stream(codec, rate=FRAMES_PER_SECOND, options=dict(_H264_ENCODERS[codec]))
        picture = self._video.codec_context
        picture.width, picture.height, picture.pix_fmt, picture.thread_type = (
            shape.width,
            shape.height,
            "yuv420p",
            "AUTO",
        )
        picture.colorspace = picture.color_primaries = picture.color_trc = _BT709
        picture.color_range = _LIMITED_RANGE
        self._audio = container.add_stream("aac", rate=self._rate, layout="stereo")
        self._audio.codec_context.bit_rate = 192_000
        container.start_encoding()

    def write(self, frames: Array) -> None:
        for rgb in frames:
            frame = self._av.VideoFrame.from_ndarray(_core.to_yuv420(rgb, bt709=True), format="yuv420p")
            frame.pts, frame.time_base = self._frames, Fraction(1, FRAMES_PER_SECOND)
            self._container.mux(self._video.encode(frame))
            self._frames += 1
        self._write_sound(self._frames * self._rate // FRAMES_PER_SECOND)

    def finish(self) -> None:
        self._write_sound(self._waveform.shape[1])
        self._container.mux(self._video.encode(None))
        self._container.mux(self._audio.encode(None))

    def _write_sound(self, end: int) -> None:
        samples = self._waveform[:, self._samples : end].copy()
        if samples.size:
            frame = self._av.AudioFrame.from_ndarray(samples, format="fltp", layout="stereo")
            frame.sample_rate, frame.pts, frame.time_base = self._rate, self._samples, Fraction(1, self._rate)
            self._container.mux(self._audio.encode(frame))
            self._samples += samples.shape[1]


@contextmanager
def _y4m(target: str, shape: Shape) -> Iterator[Sink]:
    """The format cannot name its matrix, and readers take BT.601."""
    with Path(target).open("wb") as file:
        size = f"W{shape.width} H{shape.height} F{FRAMES_PER_SECOND}:1"
        file.write(f"YUV4MPEG2 {size} Ip A1:1 C420jpeg XCOLORRANGE=LIMITED\n".encode())

        def write(frames: Array) -> None:
            for rgb in frames:
                file.write(b"FRAME\n")
                file.write(_core.to_yuv420(rgb, bt709=False))

        yield write


def _wav(waveform: Array, rate: int) -> bytes:
    """32-bit floats, which the standard library's writer does not offer."""
    ieee_float, tracks = 3, waveform.shape[0]
    layout = struct.pack("<HHIIHHH", ieee_float, tracks, rate, 4 * tracks * rate, 4 * tracks, 32, 0)
    chunks = {b"fmt ": layout, b"fact": struct.pack("<I", waveform.shape[1]), b"data": waveform.T.tobytes()}
    body = b"WAVE" + b"".join(name + struct.pack("<I", len(data)) + data for name, data in chunks.items())
    return b"RIFF" + struct.pack("<I", len(body)) + body
