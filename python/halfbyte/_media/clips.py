"""The frames and the sound of any clip, animation or still, as a player presents them."""

import heapq
import math
import struct
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

from halfbyte._calls import Array
from halfbyte._core import FRAMES_PER_SECOND, Error
from halfbyte._media import colours, filters, pictures
from halfbyte._media.filters import Frame

Selection = Callable[[Iterator[Any]], Iterable[Any]]

# libav also opens playlists, which lead to other files, and renders text as video.
_CONTAINERS = (
    "mov,matroska,avi,mpeg,mpegts,flv,asf,ogg,mxf,nut,dv,ivf,yuv4mpegpipe,mpegvideo,m4v,h264,hevc,tiff_pipe,"
    "wav,w64,aiff,caf,flac,mp3,aac,ac3,eac3"
)
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # libav's own drop WebM's alpha
# PyAV 18, the last for Python 3.11, otherwise refuses a file whose tags are not UTF-8.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
_MOST_REORDERED = 16  # frames, in H.264 and HEVC
_HIGHEST_RATE = 192_000
_MICROSECONDS = 1_000_000
# Containers round times to milliseconds. This puts a frame that starts halfway between two of ours always on the later.
_TIE_SECONDS = 0.0006
_EARLY_SECONDS = _TIE_SECONDS + 0.002  # a clip that ends within this of a frame's start does not get that frame
# Less than a lost packet of AAC or Opus, and more than the jitter of timestamps, whose correction would click.
_LEAST_GAP_SECONDS = 0.015
# By the signs of a display matrix's a, b, c, d, which takes (x, y) to (a x + c y, b x + d y).
_ORIENTATIONS = {
    (1, 0, 0, 1): [],
    (-1, 0, 0, 1): ["hflip"],
    (1, 0, 0, -1): ["vflip"],
    (-1, 0, 0, -1): ["hflip", "vflip"],
    (0, 1, -1, 0): ["transpose=clock"],
    (0, -1, 1, 0): ["transpose=cclock"],
    (0, 1, 1, 0): ["transpose=cclock_flip"],
    (0, -1, -1, 0): ["transpose=clock_flip"],
}


def frames(
    path: Path, *, rounds_end: bool = False, select: Selection | None = None
) -> Generator[Image.Image, None, None]:
    """At 24 a second: upright, progressive, with square pixels, in 8-bit sRGB, and on white where transparent.

    A still gives one frame. The frames of a stream that changes its size change with it. With `rounds_end`, a last
    frame that would show for under half its time is left out, as FFmpeg and diffusers leave it. `select`
    picks from the run of frames before the costly conversion.
    """
    if pictures.is_picture(path):
        yield from (select or iter)(_animation_frames(path, rounds_end))
        return
    with _opened(path) as container:
        stream = _video_track(container)
        if stream is None:
            raise Error(f"{path} has no video track")
        stretch = stream.sample_aspect_ratio or Fraction(1)
        pictures.require_size(path, round(stream.codec_context.width * stretch), stream.codec_context.height)
        timed = _from_zero(_in_time(container, stream), rounds_end)
        progressive = filters.apply_by_kind(timed, lambda frame: ["bwdif"] if frame.interlaced_frame else [])
        matrix = None

        def note_matrix(frame: Frame) -> Frame:
            nonlocal matrix
            # H.264 and HEVC can state it on some frames alone, and it holds from there on.
            matrix = bytes(frame.side_data.get("DISPLAYMATRIX") or b"") or matrix
            return frame

        paced = (select or iter)(map(note_matrix, _at_our_rate(progressive, rounds_end)))
        for frame in filters.apply_by_kind(paced, lambda frame: [*_to_rgb(frame, stretch), *_orientation(matrix)]):
            image = Image.fromarray(frame.to_ndarray())
            if profile := frame.side_data.get("ICC_PROFILE"):
                image.info["icc_profile"] = bytes(profile)
            yield colours.to_srgb(image, frame.color_primaries, frame.color_trc)


def has_frames(path: Path) -> bool:
    """Cover art is none."""
    if pictures.is_picture(path):
        return True
    with _opened(path) as container:
        return _video_track(container) is not None


def starts_transparent(path: Path) -> bool:
    if pictures.is_picture(path):
        return pictures.read_opacity(path) is not None
    with _opened(path) as container:
        return bool(next(_decoded(container, _video_track(container))).to_ndarray(format="rgba")[..., 3].min() < 255)


def sound(path: Path, rate: int, seconds: float) -> Array | None:
    """float32 [2, samples]: the stereo that plays for `seconds` from the first frame, or None if there is no track.

    Silence stands for what the track lacks: before its start, in its gaps and after its end.
    """
    heard = _mix(path, rate, seconds)
    return None if heard is None else heard[0]


def recording(path: Path, seconds: float) -> tuple[Array, int] | None:
    """As `sound`, but at the track's own rate, which it also returns, and no longer than the track."""
    if (heard := _mix(path, None, seconds)) is None:
        return None
    waveform, rate, end = heard
    return (waveform[:, : min(end, int(seconds * rate))].copy(), rate) if end else None


def _mix(path: Path, asked_rate: int | None, seconds: float) -> tuple[Array, int, int] | None:
    """The waveform, its rate, and the sample at which the track ends."""
    if pictures.is_picture(path):
        return None
    with _opened(path) as container:
        if (track := _sound_track(container)) is None:
            return None
        rate = asked_rate or min(track.codec_context.sample_rate or _HIGHEST_RATE, _HIGHEST_RATE)
        start, end = _start(container), 0
    waveform = np.zeros((2, math.ceil(seconds * rate)), np.float32)
    with _opened(path) as container:
        decoded = _heard(container, _sound_track(container))
        due = takewhile(lambda frame: (frame.time or 0) < start + seconds + 1, decoded)
        for frame in filters.apply_by_kind(due, lambda frame: _to_speakers(frame, rate, start)):
            # Each graph starts at 0 and pads with silence, so their outputs add up.
            target = waveform[:, frame.pts : frame.pts + frame.samples]
            target += frame.to_ndarray()[:, : target.shape[1]]
            end = max(end, frame.pts + frame.samples)
    if not np.isfinite(waveform).all():
        raise Error(f"{path} has sound that is not finite")
    return waveform.clip(-1, 1), rate, end


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """A name may hold a colon, which must not make it a URL."""
    options = {"protocol_whitelist": "file", "format_whitelist": _CONTAINERS}
    try:
        with av.open(f"file:{path}", container_options=options, **_ANY_TAGS) as container:
            yield container
    except (av.FFmpegError, ValueError) as error:
        raise Error(
            f"{path} cannot be read as a picture, a clip or a sound: {getattr(error, 'strerror', error)}"
        ) from None


def _video_track(container: Any) -> Any:
    stream = container.streams.best("video")
    if stream is not None and stream.codec_context is None:
        raise ValueError("there is no decoder for its video")
    return None if stream is None or stream.disposition & av.stream.Disposition.attached_pic else stream


def _sound_track(container: Any) -> Any:
    """The default track, or else the first, of those that can be decoded: an iPhone's spatial audio cannot."""
    tracks = [track for track in container.streams.audio if track.codec_context is not None]
    if container.streams.audio and not tracks:
        raise ValueError("there is no decoder for its sound")
    return min(tracks, key=lambda track: not track.disposition & av.stream.Disposition.default, default=None)


def _heard(container: Any, track: Any) -> Iterator[Frame]:
    """A track that was cut without encoding often starts or ends inside a packet, which players pass over."""
    damage, is_heard = None, False
    for packet in container.demux(track):
        try:
            decoded = packet.decode()
        except av.InvalidDataError as error:
            damage, decoded = error, []
        is_heard |= bool(decoded)
        yield from decoded
    if damage and not is_heard:
        raise damage


def _start(container: Any) -> float:
    """The time of the first frame, on the sound's clock."""
    stream = _video_track(container)
    if stream is None or container.format.name == "avi":  # whose frames have no times but those of decoding
        return float((container.start_time or 0) / av.time_base)
    return next((time for _, time, _ in _in_time(container, stream)), 0)


def _decoded(container: Any, stream: Any) -> Iterator[Frame]:
    decoder = stream.codec_context
    has_alpha = {key.lower(): value for key, value in stream.metadata.items()}.get("alpha_mode") == "1"
    if has_alpha and decoder.name in _ALPHA_DECODERS:
        decoder = av.CodecContext.create(_ALPHA_DECODERS[decoder.name], "r")
    for packet in container.demux(stream):
        if packet.size:  # an empty one repeats a frame
            yield from decoder.decode(packet)
    yield from decoder.decode(None)


def _with_sorted_times(decoded: Iterable[Frame]) -> Iterator[tuple[Frame, int | None]]:
    """Frames leave a decoder in the order of display, but from an AVI their times are in the order of decoding."""
    waiting: deque[Frame] = deque()
    times: list[int] = []
    for frame in chain(decoded, [None]):
        if frame is not None:
            waiting.append(frame)
            if frame.pts is not None:
                heapq.heappush(times, frame.pts)
        while len(waiting) > (0 if frame is None else _MOST_REORDERED):
            oldest = waiting.popleft()
            yield oldest, None if oldest.pts is None else heapq.heappop(times)


def _in_time(container: Any, stream: Any) -> Iterator[tuple[Frame, float, float]]:
    """Each frame with its time and its length, in seconds."""
    tick, usual_length = float(stream.time_base), 1 / float(stream.guessed_rate or FRAMES_PER_SECOND)
    before, expected = -math.inf, 0.0
    for frame, ticks in _with_sorted_times(_decoded(container, stream)):
        time = expected if ticks is None else ticks * tick
        if time < before:
            raise ValueError(f"its timestamps jump back from {before:.2f} s to {time:.2f} s; cut or remux it")
        length = frame.duration * tick or usual_length
        yield frame, time, length
        before, expected = time, time + length


def _from_zero(timed: Iterable[tuple[Frame, float, float]], rounds_end: bool) -> Iterator[Frame]:
    start = None
    for frame, time, length in timed:
        start = time if start is None else start
        length = max(
            length + (2 * _TIE_SECONDS if rounds_end else -_EARLY_SECONDS), _TIE_SECONDS
        )  # only the last one counts
        frame.time_base, frame.duration = Fraction(1, _MICROSECONDS), round(length * _MICROSECONDS)
        frame.pts = round((time - start + _TIE_SECONDS) * _MICROSECONDS)
        yield frame


def _at_our_rate(timed: Iterable[Frame], rounds_end: bool) -> Iterator[Frame]:
    def on_one_clock() -> Iterator[Frame]:  # deinterlacing halves the time base
        for frame in timed:
            factor = int(frame.time_base * 2 * _MICROSECONDS)
            frame.pts, frame.duration = frame.pts * factor, frame.duration * factor
            frame.time_base = Fraction(1, 2 * _MICROSECONDS)
            yield frame

    return filters.apply(on_one_clock(), [f"fps={FRAMES_PER_SECOND}:eof_action={'round' if rounds_end else 'pass'}"])


def _animation_frames(path: Path, rounds_end: bool) -> Iterator[Image.Image]:
    def timed() -> Iterator[tuple[Frame, float, float]]:
        time = 0.0
        for image, length in chain([first], rest):
            yield av.VideoFrame.from_ndarray(np.asarray(image)), time, length
            time += length

    rest = pictures.animation(path)
    first = next(rest)
    paced = _at_our_rate(_from_zero(timed(), rounds_end), rounds_end)
    yield from (frame.to_image() for frame in paced) if first[1] else first[:1]


def _to_rgb(frame: Frame, stretch: Fraction) -> list[str]:
    if frame.color_trc == colours.UNSPECIFIED and frame.side_data.get("DOVI_METADATA"):
        raise ValueError("it is Dolby Vision HDR of profile 5; export it as HDR10, HLG or SDR")
    if "f32" in frame.format.name:
        colours.require_range(frame.to_ndarray())
    scale = f"scale=w={max(1, round(frame.width * stretch))}:h=ih:flags=bicubic+accurate_rnd+full_chroma_int"
    # Players take a large picture that names no matrix as BT.709; libav would take BT.601.
    if frame.colorspace == colours.UNSPECIFIED and (frame.width >= 1280 or frame.height > 576):
        scale += ":in_color_matrix=bt709"
    has_alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
    return [scale, "format=rgba" if has_alpha else "format=rgb24"]


def _orientation(matrix: bytes | None) -> list[str]:
    a, b, _, c, d = struct.unpack_from("=5i", matrix) if matrix else (1, 0, 0, 0, 1)
    noise = max(map(abs, (a, b, c, d))) / 100
    signs = tuple((value > noise) - (value < -noise) for value in (a, b, c, d))
    if any(signs) and signs not in _ORIENTATIONS:
        raise ValueError(
            f"it is tagged as rotated by {math.degrees(math.atan2(-b, a)):.0f} degrees, which is not a right angle"
        )
    return _ORIENTATIONS.get(signs, [])


def _to_speakers(frame: Frame, rate: int, start: float) -> list[str]:
    # One channel plays on both sides at its full level. A mix of many is scaled so that it cannot clip.
    layout = "mono" if frame.layout.nb_channels == 1 else "stereo"
    return [
        f"asettb=1/{frame.sample_rate}",
        f"asetpts=PTS-({round(start * frame.sample_rate)})",
        f"aresample={rate}:async=1:first_pts=0:min_hard_comp={_LEAST_GAP_SECONDS}:rematrix_maxval=1",
        f"aformat=sample_fmts=fltp:channel_layouts={layout}",
        "asetpts=NB_CONSUMED_SAMPLES",  # some frames come with no time
    ]
