"""MiniMax-H3 from a prompt to a clip with sound."""

import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Unpack

from halfbyte import _core, _h3
from halfbyte._calls import FilePath, Progress, Report, refuse_unknown
from halfbyte._core import Error
from halfbyte._h3 import H3Model, OnEstimate
from halfbyte._video import decoding, inputs, media, outputs, preview
from halfbyte._video.inputs import InputOptions, Inputs
from halfbyte._video.parts import Found, cache_folder
from halfbyte._video.tokens import PromptTokenizer


class VideoOptions(_h3.ClipOptions, InputOptions, total=False):
    """See `H3Pipeline.video`."""

    lora: _h3.Loras
    preview: FilePath | None


@dataclass
class Clip:
    """A clip that has passed every check. Each later phase adds to its report."""

    native: _core.Clip
    plan: Report
    output: Path | None
    finish: decoding.Finish
    loras: dict[Any, float]  # its own, on top of the denoiser's
    receipts: list[Report]  # of all of them, with its own last
    preview: Path | None
    notes: list[str]
    identity: outputs.Identity | None = None
    is_numbered: bool = False  # its name is not the user's own, so it replaces no other clip
    report: Report = field(default_factory=dict)
    result: _core.SampleResult | None = None


class H3Pipeline:
    """H3's denoiser with its text encoder and VAEs, from `halfbyte.load`. Threads may share it; their calls take turns.

    LoRAs, the attention mode and the memory limit are set on `denoiser`. The denoiser for references follows it.
    """

    denoiser: H3Model

    def __init__(self, found: Found, asked: _core.LoadOptions, cache: FilePath | bool) -> None:
        self._found, self._asked, self._cache = found, asked, cache_folder(cache)
        self._tokenizer = PromptTokenizer(Path(found.paths["tokenizer"]))
        self.denoiser = H3Model(Path(found.paths["denoiser"]), asked, found.comfy)
        self._native = _core.Pipeline(self.denoiser._native, found.paths, asked, self._cache)
        self._twin: H3Pipeline | None = None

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
        on_estimate: OnEstimate | None = None,
        **options: Unpack[VideoOptions],
    ) -> Report:
        """Makes a clip, and returns what `halfbyte video --json` prints. The options are that command's flags.

        Without an `output`, the result holds "pixels", uint8 [frames, height, width, 3], and "waveform", float32
        [2, samples]. A picture is a path, a Pillow image or a uint8 array. A clip or a sound is a path, such an array,
        or such a result. `references` is a list of them, and `guides` a list of pairs of one and its first frame.
        `lora` is as in `load`, for this clip alone. `progress` and `on_estimate` are as in `H3Model.sample`.
        """
        refuse_unknown(options, VideoOptions)
        inputs.check(options)
        with self.denoiser._lock:
            maker, target = self._for(options), None if output is None else Path(output)
            self._give_device_to(maker)
            clip = maker._prepare(prompt, target, options, maker._read(options, target))
            if clip.output is not None:
                outputs.require_own_sound(clip.output)
            for remark in filter(None, [*clip.notes, maker._encode([clip], None)]):
                warnings.warn(remark, stacklevel=2)
            maker._sample(clip, _h3._once_a_step(progress), on_estimate)
            maker._save(clip)
            return maker._render(clip, None)

    def decode(self, latents: FilePath, *, output: FilePath | None = None) -> Report:
        """Decodes a file that `video` or `sample` wrote. The result is as `video`'s."""
        with self.denoiser._lock:
            self._give_device_to(self)
            target = None if output is None else Path(output)
            return decoding.decode(self._native, self._found, Path(latents), target, self._cache, None)

    def release(self) -> None:
        """Gives all device memory back. The next call loads what it needs again."""
        with self.denoiser._lock:
            self._give_device_to(None)

    def _give_device_to(self, user: "H3Pipeline | None") -> None:
        for pipeline in (self, self._twin):
            if pipeline is not None and pipeline is not user:
                pipeline._native.release()

    def _for(self, options: Mapping[str, Any]) -> "H3Pipeline":
        """This pipeline, or for references its twin around the other denoiser."""
        if not options.get("references") or self._found.is_for_references:
            return self
        if self._twin is None:
            found = self._found.with_other_denoiser()
            if not found.is_for_references:
                return self
            self._native.release()  # the twin plans with the memory that is free now
            self._twin = H3Pipeline(found, self._asked, self._cache or False)
        self._twin.denoiser._follow(self.denoiser)
        return self._twin

    def _read(self, options: Mapping[str, Any], output: Path | None) -> Inputs:
        return inputs.read(options, self._found, self._native, is_still=output is not None and media.is_still(output))

    def _prepare(
        self, prompt: str, output: Path | None, options: VideoOptions, read: Inputs, prompt_file: str | None = None
    ) -> Clip:
        try:
            prompt.encode()
        except UnicodeEncodeError as error:
            raise Error(f"the prompt is not valid Unicode at character {error.start}") from None
        sampling: Any = {name: value for name, value in options.items() if name in _h3.ClipOptions.__annotations__}
        request = _h3._request(sampling | read.size)
        request.pipeline_folder = self._found.folder
        sheet = Path(given).expanduser() if (given := options.get("preview")) else None
        read.native.has_preview = sheet is not None
        loras = _h3.lora_strengths(options.get("lora"))
        with self.denoiser._with_loras(loras):
            native = self._native.prepare(request, prompt, read.native, self._tokenizer)
            plan = self._native.plan(native)
            receipts = [self.denoiser._receipts[name] for name in self.denoiser.loras]
            files = [*self._found.paths.values(), *self.denoiser._native.files(), *read.paths]
        files += _h3.paths_among([prompt_file])
        if output is not None:
            media.check(output, media.Shape(request.width, request.height, self._native.sample_rate), files)
            for latents in {output.with_suffix(outputs.LATENTS_SUFFIX), outputs.latents_path(output)}:
                _core.require_writable(str(latents), files)
        if sheet is not None:
            preview.check(sheet, files, output)
        notes = list(read.notes)
        if bool(options.get("references")) != self._found.is_for_references:
            notes.append(
                "by its name this denoiser is for references; the FL2VA one is for prompts and keyframes"
                if self._found.is_for_references
                else "by its name this denoiser is not for references, which need the Ref2VA one"
            )
        finish = decoding.Finish(native, read.earlier, read.length, read.shows_last)
        return Clip(native, plan, output, finish, loras, receipts, sheet, notes)

    def _encode(self, clips: Sequence[Clip], progress: Progress | None) -> str:
        """Returns a remark if the embeddings could not be cached."""
        start = time.monotonic()
        with self.denoiser._with_loras(clips[0].loras):  # the denoiser may load meanwhile, as that clip needs it
            fault = self._native.encode([clip.native for clip in clips], progress)
        for clip in clips:
            clip.report["text_cached"] = clip.native.is_text_cached
            clip.report["encode_seconds"] = (time.monotonic() - start) / len(clips)
        return fault and f"prompt embeddings are not being cached: {fault}"

    def _sample(self, clip: Clip, progress: Progress, on_estimate: OnEstimate | None = None) -> None:
        settings: Report = {"fingerprint": clip.identity[0]} if clip.identity else {}
        if (count := clip.finish.count(sampled := clip.plan["settings"]["frames"])) != sampled:
            settings["clip_frames"] = count
        with self.denoiser._with_loras(clip.loras), ExitStack() as stack:
            show = stack.enter_context(preview.updating(clip.preview, self._native.palette)) if clip.preview else None
            clip.result = self._native.sample(clip.native, settings, progress, _h3._watching(on_estimate, show))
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
            self._native, self._found, latents, "the latents", settings, clip.output, progress, clip.finish
        )
