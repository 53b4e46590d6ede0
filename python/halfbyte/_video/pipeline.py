"""MiniMax-H3 from a prompt to a clip with sound."""

import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Unpack

from halfbyte import _core, _h3
from halfbyte._calls import FilePath, Progress, Report, refuse_unknown
from halfbyte._core import Error
from halfbyte._h3 import H3Model
from halfbyte._video import decoding, keyframes, media, outputs
from halfbyte._video.parts import Found, cache_folder
from halfbyte._video.tokens import PromptTokenizer


class VideoOptions(_h3.ClipOptions, total=False):
    """See `H3Pipeline.video`."""

    first_frame: keyframes.Picture | None
    last_frame: keyframes.Picture | None


@dataclass
class Clip:
    """A clip that has passed every check. Each later phase adds to its report."""

    native: _core.Clip
    output: Path | None
    identity: outputs.Identity | None = None
    is_numbered: bool = False  # its name is not the user's own, so it replaces no other clip
    report: Report = field(default_factory=dict)
    result: _core.SampleResult | None = None


class H3Pipeline:
    """H3's denoiser with its text encoder and VAEs, from `halfbyte.load`. Threads may share it; their calls take turns.

    LoRAs, the attention mode and the memory limit are set on `denoiser`.
    """

    denoiser: H3Model

    def __init__(self, found: Found, asked: _core.LoadOptions, cache: FilePath | bool) -> None:
        self._found, self._cache = found, cache_folder(cache)
        self._tokenizer = PromptTokenizer(Path(found.paths["tokenizer"]))
        self.denoiser = H3Model(Path(found.paths["denoiser"]), asked)
        self._native = _core.Pipeline(self.denoiser._native, found.paths, asked, self._cache)

    def __repr__(self) -> str:
        return f"<halfbyte.H3Pipeline around {self.denoiser!r}>"

    @property
    def parts(self) -> dict[str, str]:
        """The path of each part."""
        return dict(self._found.paths)

    def video(
        self,
        prompt: str,
        *,
        output: FilePath | None = None,
        progress: Progress | None = None,
        **options: Unpack[VideoOptions],
    ) -> Report:
        """Makes a clip, and returns what `halfbyte video --json` prints. The options are that command's flags.

        Without an `output`, the result holds "pixels", uint8 [frames, height, width, 3], and "waveform", float32
        [2, samples]. A keyframe is a path, a Pillow image or a uint8 array. `progress(done, total)` follows the steps.
        """
        with self.denoiser._lock:
            clip = self._prepare(prompt, None if output is None else Path(output), options)
            if clip.output is not None:
                outputs.require_own_sound(clip.output)
            if fault := self._encode([clip], None):
                warnings.warn(fault, stacklevel=2)
            self._sample(clip, _h3._once_a_step(progress))
            self._save(clip)
            return self._render(clip, None)

    def decode(self, latents: FilePath, *, output: FilePath | None = None) -> Report:
        """Decodes a file that `video` or `sample` wrote. The result is as `video`'s."""
        with self.denoiser._lock:
            target = None if output is None else Path(output)
            return decoding.decode(self._native, self._found, Path(latents), target, self._cache, None)

    def _prepare(self, prompt: str, output: Path | None, options: VideoOptions, prompt_file: str | None = None) -> Clip:
        refuse_unknown(options, VideoOptions)
        try:
            prompt.encode()
        except UnicodeEncodeError as error:
            raise Error(f"the prompt is not valid Unicode at character {error.start}") from None
        given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        first, last, width, height = (given.pop(key, None) for key in ("first_frame", "last_frame", "width", "height"))
        (width, height), pictures = keyframes.put_on_canvas(first, last, width, height, self._found.canvas)
        request = _h3._request(_h3.SampleOptions(width=width, height=height, **given))  # type: ignore[typeddict-item]
        request.pipeline_folder = self._found.folder
        native = self._native.prepare(request, prompt, pictures[0], pictures[1], self._tokenizer)
        if output is not None:
            inputs = [*self._found.paths.values(), *self.denoiser._native.files()]
            inputs += _h3.paths_among([options.get("first_frame"), options.get("last_frame"), prompt_file])
            media.check(output, media.Shape(width, height, self._native.sample_rate), inputs)
            for latents in {output.with_suffix(outputs.LATENTS_SUFFIX), outputs.latents_path(output)}:
                _core.require_writable(str(latents), inputs)
        return Clip(native, output)

    def _encode(self, clips: Sequence[Clip], progress: Progress | None) -> str:
        """Returns a remark if the embeddings could not be cached."""
        start = time.monotonic()
        fault = self._native.encode([clip.native for clip in clips], progress)
        for clip in clips:
            clip.report["text_cached"] = clip.native.is_text_cached
            clip.report["encode_seconds"] = (time.monotonic() - start) / len(clips)
        return fault and f"prompt embeddings are not being cached: {fault}"

    def _sample(self, clip: Clip, progress: Progress) -> None:
        clip.result = self._native.sample(clip.native, clip.identity[0] if clip.identity else "", progress)
        clip.report.update(clip.result.report, parts=self.parts, latents=None)

    def _save(self, clip: Clip) -> None:
        if clip.result is not None and clip.output is not None:
            clip.report["latents"] = str(outputs.latents_path(clip.output, clip.identity if clip.is_numbered else None))
            clip.result.save(clip.report["latents"])

    def _render(self, clip: Clip, progress: Progress | None) -> Report:
        assert clip.result is not None
        latents, settings = _core.Latents(clip.result), clip.result.settings
        if clip.identity:
            settings = {**settings, "vae_fingerprint": clip.identity[1]}
        return clip.report | decoding.render(
            self._native, self._found, latents, "the latents", settings, clip.output, progress
        )
