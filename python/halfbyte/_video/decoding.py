"""From latents to a file, or to arrays."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from halfbyte import _core
from halfbyte._calls import Array, Progress, Report
from halfbyte._video import media, outputs
from halfbyte._video.parts import DECODERS, Found

Decoder = _core.Pipeline | _core.ClipDecoder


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
    report = render(decoder, found, _core.Latents(str(path)), str(path), settings, output, progress)
    return {**settings, "latents": str(path), **report}


def render(
    decoder: Decoder,
    found: Found,
    latents: _core.Latents,
    source: str,
    settings: Mapping[str, Any],
    output: Path | None,
    progress: Progress | None,
) -> Report:
    """Writes `output`. Without one, the report holds the frames as "pixels" and the samples as "waveform"."""
    start = time.monotonic()
    size = decoder.check(latents, source)
    shape = media.Shape(size["width"], size["height"], decoder.sample_rate)
    if output is not None:
        media.check(output, shape, [source, *found.paths.values()])
        outputs.require_own_sound(output)
    sound = decoder.sound(latents, None)
    report = {**size, "output": output and str(output), "sound": sound.report}
    report["sound_seconds"] = time.monotonic() - start
    if output is None:
        import numpy as np

        chunks: list[Array] = []
        decoder.frames(latents, chunks.append, progress)
        report.update(pixels=np.concatenate(chunks), waveform=sound.waveform)
    else:
        decoders = {part: Path(found.paths[part]).name for part in DECODERS}
        with media.writing(output, shape, sound.waveform, {**settings, **decoders}) as sink:
            decoder.frames(latents, sink, progress)
    return {**report, "frames_seconds": time.monotonic() - start - report["sound_seconds"]}
