"""From latents to a file, or to arrays."""

import functools
import time
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from halfbyte import _core
from halfbyte._calls import Array, Progress, Report
from halfbyte._core import FRAMES_PER_SECOND
from halfbyte._video import media, outputs
from halfbyte._video.parts import DECODERS, Found

if TYPE_CHECKING:
    from halfbyte._video.edits import Earlier

Decoder = _core.Pipeline | _core.ClipDecoder


@dataclass
class Finish:
    """What becomes of decoded frames and samples when the clip is made from another."""

    clip: _core.Clip | None = None  # it puts back what stays of its source
    earlier: "Earlier | None" = None
    length: int | None = None
    shows_last: bool = False  # in a still

    def count(self, decoded: int) -> int:
        return (self.earlier.count if self.earlier else 0) + (self.length or decoded)

    def sound(self, decoded: _core.Sound, frames: int, rate: int) -> tuple[Array, Report]:
        import numpy as np

        sound = decoded if self.clip is None else self.clip.restore_sound(decoded)
        waveform = sound.waveform
        if self.length is not None and self.length < frames:
            waveform = waveform[:, : round(self.length * rate / FRAMES_PER_SECOND)]
        if self.earlier is not None:
            waveform = np.concatenate([self.earlier.waveform, waveform], axis=1)
        return waveform, {**sound.report, "samples": waveform.shape[1]}

    def frames(self, decoder: Decoder, latents: _core.Latents, sink: media.Sink, progress: Progress | None) -> None:
        for run in self.earlier.frames() if self.earlier else ():
            sink(run)
        done = 0

        def take(run: Array) -> None:
            nonlocal done
            if self.clip is not None:
                self.clip.restore_frames(done, run)
            if len(kept := run if self.length is None else run[: max(self.length - done, 0)]):
                sink(kept)
            done += len(run)

        decoder.frames(latents, take, progress)


def vae_fingerprint(found: Found, cache: str) -> str:
    return outputs.digest([_core.fingerprint(part, found.paths[part], cache) for part in DECODERS])


def stored_settings(found: Found, path: Path, cache: str) -> dict[str, Any]:
    """Those of the clip that a file of latents decodes to."""
    settings = {**_core.read_settings(str(path)), "vae_fingerprint": vae_fingerprint(found, cache)}
    return {"fingerprint": outputs.digest(_core.fingerprint_file(str(path), ""))} | settings


def decode(
    decoder: Decoder, found: Found, path: Path, output: Path | None, cache: str, progress: Progress | None
) -> Report:
    """Decodes a file of latents. The report has the settings that it holds."""
    settings = _core.read_settings(str(path)) if output is None else stored_settings(found, path, cache)
    if remark := outputs.part_of_clip(path):
        warnings.warn(remark, stacklevel=3)
    report = render(decoder, found, _core.Latents(str(path)), str(path), settings, output, progress, Finish())
    return {**settings, "latents": str(path), **report}


def render(
    decoder: Decoder,
    found: Found,
    latents: _core.Latents,
    source: str,
    settings: Mapping[str, Any],
    output: Path | None,
    progress: Progress | None,
    finish: Finish,
) -> Report:
    """Writes `output`. Without one, the report holds the frames as "pixels" and the samples as "waveform"."""
    start = time.monotonic()
    size = decoder.check(latents, source)
    shape = media.Shape(size["width"], size["height"], decoder.sample_rate)
    if output is not None:
        media.check(output, shape, [source, *found.paths.values()])
        outputs.require_own_sound(output)
    coming = decoder.sound(latents, None)
    sound_seconds = time.monotonic() - start
    sound = functools.cache(lambda: finish.sound(coming.get(), size["frames"], shape.sample_rate))
    report = {**size, "frames": finish.count(size["frames"]), "output": output and str(output)}
    tags = {**settings, **{part: Path(found.paths[part]).name for part in DECODERS}}
    try:
        if output is None:
            import numpy as np

            chunks: list[Array] = []
            finish.frames(decoder, latents, chunks.append, progress)
            report.update(pixels=np.concatenate(chunks), waveform=sound()[0])
        elif media.is_still(output):
            with media.writing_still(output, tags, shows_last=finish.shows_last) as sink:
                finish.frames(decoder, latents, sink, progress)
                report.update(frames=1, sound=sound()[1] | {"problems": []})
        else:
            with media.writing(output, shape, lambda: sound()[0], tags) as sink:
                finish.frames(decoder, latents, sink, progress)
    finally:
        with suppress(_core.Error):  # so that its thread ends with this call; the first failure is the one to report
            coming.get()
    report.setdefault("sound", sound()[1])
    return {**report, "sound_seconds": sound_seconds, "frames_seconds": time.monotonic() - start - sound_seconds}
