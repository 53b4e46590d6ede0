"""libav's filters, applied to a run of frames."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, groupby
from typing import Any

import av
import av.filter

Frame = Any  # av's VideoFrame or AudioFrame


def apply(frames: Iterable[Frame], filters: Sequence[str], threads: int = 1) -> Iterator[Frame]:
    """Each filter is written as on FFmpeg's command line: "fps=24". With 0 `threads`, all cores work."""
    frames = iter(frames)
    if not filters:
        yield from frames
    if (first := next(frames, None)) is None:
        return
    graph = av.filter.Graph()
    graph.threads = threads
    if isinstance(first, av.AudioFrame):
        samples = f"sample_rate={first.sample_rate}:sample_fmt={first.format.name}:channel_layout={first.layout.name}"
        source, sink = graph.add("abuffer", f"{samples}:time_base={first.time_base}"), graph.add("abuffersink")
    else:
        picture = f"video_size={first.width}x{first.height}:pix_fmt={first.format.name}:pixel_aspect=1"
        colours = f"colorspace={int(first.colorspace)}:range={int(first.color_range)}"
        source, sink = graph.add("buffer", f"{picture}:{colours}:time_base={first.time_base}"), graph.add("buffersink")
    graph.link_nodes(source, *(graph.add(*text.split("=", 1)) for text in filters), sink).configure()
    for frame in chain([first], frames, [None]):
        source.push(frame)
        with suppress(av.BlockingIOError, av.EOFError):
            while True:
                yield sink.pull()


def apply_by_kind(frames: Iterable[Frame], filters_for: Callable[[Frame], Sequence[str]]) -> Iterator[Frame]:
    """A graph takes frames of one kind, so a new one starts wherever a stream changes its size or format."""
    for (_, filters), run in groupby(frames, lambda frame: (_kind(frame), filters_for(frame))):
        yield from apply(run, filters)


def _kind(frame: Frame) -> tuple[object, ...]:
    if isinstance(frame, av.AudioFrame):
        return frame.format.name, frame.layout.name, frame.sample_rate
    return frame.format.name, frame.width, frame.height, frame.colorspace, frame.color_range
