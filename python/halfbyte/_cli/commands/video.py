"""Make a clip with sound from a prompt, with MiniMax-H3.

MODEL is a diffusers or original folder, ComfyUI's models folder, one denoiser in either, or a Hub name.
The latents are saved beside each clip before they are decoded.
"""

import argparse
import shlex
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from halfbyte import _core, _hub
from halfbyte._calls import Report
from halfbyte._cli import console, flags, sampling, signals
from halfbyte._cli.clip_identity import Identifier
from halfbyte._cli.console import note
from halfbyte._core import FRAMES_PER_SECOND, Error, format_bytes
from halfbyte._video import decoding, inputs, media, outputs, parts, spellings
from halfbyte._video.inputs import TRAINED_FRAMES, InputOptions
from halfbyte._video.pipeline import Clip, H3Pipeline, VideoOptions
from halfbyte._video.prompt_file import Entry, naming, read_prompts, shows_pictures, sweep

Job = tuple[Entry, Path]

# The text encoder runs once for this many clips, whose embeddings and media wait on the host.
_CLIPS_AT_ONCE = 32
_MEDIA_BYTES_AT_ONCE = 2 << 30
_OTHER_SUFFIXES = (".mov", ".mkv", ".webm", ".avi", ".gif", ".webp", ".jpg", ".jpeg")  # never meant as a folder
_ANY_SHAPE = media.Shape(width=32, height=32, sample_rate=32000)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", type=flags.text, metavar="TEXT", help="what the clip shows, and how it sounds")
    source.add_argument("--prompts", metavar="FILE", help="text, .jsonl or .json; torchrun's ranks share them out")
    source.add_argument("--decode", metavar="FILE", help="latents from `video` or `sample`; needs only the VAEs")
    about = "an .mp4, a .y4m with a .wav beside it, or a .png; for several clips, a folder or such a name to number"
    parser.add_argument("-o", "--output", required=True, metavar="PATH", help=about)
    parser.add_argument("--skip-existing", action="store_true", help="skip clips already made from the same inputs")
    parser.add_argument("--preview", metavar="FILE", help="a .png or .jpg that shows the estimate after each step")
    canvas, length = "in the proportions of the source or keyframe", "the source's or the soundtrack's length"
    group = sampling.add_clip(parser, {"width": canvas, "height": canvas, "frames": length})
    about = "a clip for each, such as 1,2,10-15"
    group.add_argument("--seeds", type=flags.spelled(spellings.seeds), default=(), metavar="LIST", help=about)
    _add_conditions(parser.add_argument_group("pictures, clips and sounds to follow"))
    _add_edits(parser.add_argument_group("starting from a clip, or from its latents"))
    sampling.add_loras(parser)
    flags.add_parts(parser)
    cache = parser.add_argument_group("prompt embeddings").add_mutually_exclusive_group()
    cache.add_argument("--cache", default=True, metavar="DIR", help="shared with `train`; default: ~/.cache/halfbyte")
    cache.add_argument("--no-cache", dest="cache", action="store_false", help="neither read nor write any")
    flags.add_options(parser, "video", "memory")


def _add_conditions(group: argparse._ArgumentGroup) -> None:
    group.add_argument("--first-frame", metavar="PICTURE", help="a PNG or JPEG that the clip starts from")
    group.add_argument("--last-frame", metavar="PICTURE", help="a picture that the clip ends on")
    about = "what the prompt calls <Picture 1>, <Video 1>, <Audio 1> and so on; may be repeated"
    flags.add_repeated(group, "--reference", "FILE", about, dest="references")
    flags.add_integer(group, "--reference-size", "PIXELS", "a reference picture's short side; default: 2048")
    about = "what the clip shows or plays from that frame on, negative from the end; may be repeated"
    flags.add_repeated(group, "--guide", "FILE[:FRAME]", about, dest="guides", type=flags.spelled(spellings.guide))
    group.add_argument("--soundtrack", metavar="FILE", help="the clip's sound, which the picture follows")


def _add_edits(group: argparse._ArgumentGroup) -> None:
    group.add_argument("--source", metavar="CLIP", help="the clip to change")
    about = "the noise level to start from, before the shift; default: 0.5, or 1 with a mask"
    group.add_argument("--strength", type=float, metavar="X", help=about)
    group.add_argument("--mask", metavar="FILE", help="a picture or a clip, white where the source is made anew")
    about = "the frames to make anew, at 24 a second and counted from 0"
    group.add_argument("--mask-frames", type=flags.spelled(spellings.frame_range), metavar="FIRST-LAST", help=about)
    group.add_argument("--extend", metavar="CLIP", help="go on from its end, and write both")
    about = f"how many of its last frames the new --frames start with; default: {inputs.USUAL_OVERLAP}"
    flags.add_integer(group, "--overlap", "F", about)


def run(args: argparse.Namespace) -> int:
    sampling.check_loras(args)
    if args.seeds and args.seed:
        raise Error("give either --seed or --seeds")
    rank, world_size = flags.take_rank(args)
    with signals.unwinding_on_sigterm(), console.noting_warnings():
        work = _list_work(args)[rank::world_size]
        skipped: list[str] = []
        reports = [] if not work else _decode(args, skipped) if args.decode else _make_clips(args, work, skipped)
        if skipped or world_size > 1:
            note(f"rank {rank} of {world_size}: " * (world_size > 1) + f"{len(reports)} made, {len(skipped)} skipped")
    if args.json and (args.prompts or args.seeds or not reports):
        console.print_json({"clips": reports, "skipped": skipped, "rank": rank, "world_size": world_size})
    elif args.json:
        console.print_json(reports[0])
    return 0 if all(map(sampling.is_in_bounds, reports)) else 1


def _batch(args: argparse.Namespace) -> outputs.Batch:
    output = Path(args.output)
    if output.suffix.lower() in _OTHER_SUFFIXES and not output.is_dir():
        media.check(output, _ANY_SHAPE, [])
    return outputs.Batch(output, output.suffix.lower() in media.SUFFIXES)


def _list_work(args: argparse.Namespace) -> list[Job]:
    lone = Entry("", args.prompt or "")
    entries = sweep(lone, args.seeds) if args.prompts is None else read_prompts(Path(args.prompts), args.seeds)
    given = flags.given(args, *VideoOptions.__annotations__)
    merged = [given | entry.options for entry in entries]
    for key, needed in inputs.MODIFIERS.items():  # such a flag is for the entries that can use it
        if any(options[needed] for options in merged):
            for entry, options in zip(entries, merged, strict=True):
                options[key] = options[key] if options[needed] else entry.options.get(key)
    entries = [replace(entry, options=options) for entry, options in zip(entries, merged, strict=True)]
    if not entries[0].name:
        return [(entries[0], Path(args.output))]
    work = [(entry, _batch(args).path(entry.name, is_still=entry.is_still)) for entry in entries]
    written = [*(output for entry, output in work if not entry.is_numbered), *map(Path, filter(None, [args.preview]))]
    outputs.require_apart(written, (path for options in merged for path in inputs.paths_in(options)))
    return work


def _is_finished(output: Path, identity: outputs.Identity) -> bool:
    """For --skip-existing and a name that the user chose, where another clip can be neither skipped nor replaced."""
    if (found := outputs.identity_of(output)) not in (None, identity):
        raise Error(
            f"{output} differs from the clip asked for: it was made from another prompt, or other keyframes, parts, "
            "LoRAs or settings. Move it, or leave out --skip-existing to replace it"
        )
    return found is not None


def _decode(args: argparse.Namespace, skipped: list[str]) -> list[Report]:
    if args.loras[1:] or any(
        flags.given(args, *InputOptions.__annotations__, "width", "height", "seeds", "preview").values()
    ):
        raise Error(
            "--decode takes the latents as they are, so sizes, keyframes, other media, previews and LoRAs cannot apply"
        )
    _core.read_settings(args.decode)  # before any download, as is the next
    media.check(Path(args.output), _ANY_SHAPE, [args.decode])
    found = flags.find_parts(args, parts.DECODERS, with_pictures=False)
    latents, output, cache = Path(args.decode), Path(args.output), parts.cache_folder(args.cache)
    if args.skip_existing and _is_finished(
        output, outputs.identity_in(decoding.stored_settings(found, latents, cache))
    ):
        skipped.append(str(output))
        return []
    decoder = _core.ClipDecoder(found.paths, flags.load_options(args))
    with console.progress("decoding") as progress:
        report = decoding.decode(decoder, found, latents, output, cache, progress)
    _announce(args, report)
    return [report]


def _make_clips(args: argparse.Namespace, work: Sequence[Job], skipped: list[str]) -> list[Report]:
    if not all(entry.prompt.strip() for entry, _ in work):
        note("warning: a prompt is empty")
    pipeline = _open_pipeline(args, work)
    sampling.set_up(pipeline.denoiser, args)
    # Every entry is checked first, so that none fails after hours. Each denoiser then makes all of its clips.
    queues: dict[H3Pipeline, _Queue] = {}
    for entry, output in work:
        with naming(entry):
            maker = pipeline._for(entry.options)
        if maker not in queues:
            queues[maker] = _Queue(maker, args)
            if maker is not pipeline:
                note(f"denoiser for references: {maker.parts['denoiser']}")
        if finished := queues[maker].add((entry, output)):
            skipped.append(str(finished))
    reports: list[Report] = []
    for maker, queue in queues.items():
        pipeline._give_device_to(maker)
        for clips in queue.groups():
            reports += _make_group(args, maker, clips)
    if reports:
        console.note_run(reports[-1]["run"])
    return reports


def _unseeded(entry: Entry) -> object:
    return entry.options | {"seed": None}


def _open_pipeline(args: argparse.Namespace, work: Sequence[Job]) -> H3Pipeline:
    entries = [entry for entry, _ in work]
    with ThreadPoolExecutor(1) as aside:
        aside.submit(_core.warm_up, flags.load_options(args))  # whatever it raises, the pipeline raises too
        # These mistakes need not wait for a download.
        if _hub.hub_name(args.model):
            _core.choose_canvas(args.width, args.height, (16, 9))
        media.check(work[0][1], _ANY_SHAPE, [])
        for _, sweep_of_one in groupby(entries, _unseeded):
            with naming(entry := next(sweep_of_one)):
                inputs.check(entry.options)
        for_references = all(entry.options["references"] for entry in entries)
        found = flags.find_parts(
            args, parts.PARTS, with_pictures=shows_pictures(entries), for_references=for_references
        )
        return H3Pipeline(found, flags.load_options(args), args.cache)


class _Queue:
    """The clips that one denoiser makes, in groups that share a pass of the text encoder.

    Only the first group is kept in memory once it is checked. The others are prepared again in their turn.
    """

    def __init__(self, pipeline: H3Pipeline, args: argparse.Namespace) -> None:
        self._pipeline, self._args = pipeline, args
        self._identify, self._batch = Identifier(pipeline, args), _batch(args)
        self._clips: list[Clip] = []
        self._waiting: deque[Job] = deque()
        self._read: tuple[object, inputs.Inputs] | None = None

    def add(self, job: Job) -> Path | None:
        """Returns the file that makes the clip needless, if any."""
        clip = self._prepare(*job)
        if finished := _settle(self._args, clip, self._batch):
            return finished
        if self._is_full():
            self._waiting.append(job)
        else:
            self._clips.append(clip)
        return None

    def groups(self) -> Iterator[list[Clip]]:
        while self._clips:
            yield self._clips
            self._clips.clear()
            while self._waiting and not self._is_full():
                self._clips.append(self._prepare(*self._waiting.popleft()))

    def _is_full(self) -> bool:
        held = sum(values.nbytes for clip in self._clips for values in clip.native.media)
        return len(self._clips) >= _CLIPS_AT_ONCE or held > _MEDIA_BYTES_AT_ONCE

    def _prepare(self, entry: Entry, output: Path) -> Clip:
        options: Any = entry.options
        with naming(entry):
            wanted = _unseeded(entry), media.is_still(output)
            if self._read is None or self._read[0] != wanted:  # a sweep reads its files once
                self._read = wanted, self._pipeline._read(options, output)
            clip = self._pipeline._prepare(entry.prompt, output, options, self._read[1], self._args.prompts)
        clip.identity, clip.is_numbered = self._identify(clip, options), entry.is_numbered
        return clip


def _settle(args: argparse.Namespace, clip: Clip, batch: outputs.Batch) -> Path | None:
    """The file that makes this clip needless, if any. Raises if the clip has no place."""
    assert clip.output is not None
    assert clip.identity is not None
    if not clip.is_numbered:
        if args.skip_existing and _is_finished(clip.output, clip.identity):
            return clip.output
        outputs.require_own_sound(clip.output)
        return None
    return batch.claim(clip.identity, clip.output) if args.skip_existing else None


def _avoid_other_clips(clip: Clip) -> None:
    """Called before each of a clip's files is written, since another run may have written there meanwhile."""
    if clip.is_numbered and clip.output and clip.identity:
        numbered, clip.output = clip.output, outputs.unused_path(clip.output, clip.identity)
        if clip.output != numbered:
            note(f"warning: {numbered} is taken by a different clip, which is kept; this one is {clip.output}")


def _make_group(args: argparse.Namespace, pipeline: H3Pipeline, clips: list[Clip]) -> list[Report]:
    """Where the denoiser and the video decoder do not fit together, decoding waits, so that each is loaded once."""
    decodes_at_once = all(clip.plan["holds_both"] for clip in clips)
    _note_plan(pipeline, clips[0].plan)
    own = [receipt for clip in clips for receipt in clip.receipts[len(clip.receipts) - len(clip.loras) :]]
    for receipt in {(one["file"], one["strength"]): one for one in own}.values():
        sampling.note_receipt(receipt)
    for remark in dict.fromkeys(remark for clip in clips for remark in clip.notes):
        note(f"warning: {remark}")
    with console.progress("encoding") as progress:
        if fault := signals.run_interruptibly(lambda report: pipeline._encode(clips, report), progress):
            note(fault)
    reports = []
    for clip in clips:
        _sample(pipeline, clip)
        if decodes_at_once:
            reports.append(_render(args, pipeline, clip))
    return reports or [_render(args, pipeline, clip) for clip in clips]


def _note_plan(pipeline: H3Pipeline, plan: Report) -> None:
    sampling.note_plan(
        plan["settings"] | {"text": "encoded"},
        plan["notes"],
        pipeline.denoiser.describe_run(),
        plan["sampling"],
    )
    phases = {"the text encoder": "text_bytes", "the VAEs' encoders": "keyframe_bytes", "decoding": "decoding_bytes"}
    note(
        "  at other times, up to "
        + ", ".join(f"{format_bytes(plan[key])} for {name}" for name, key in phases.items() if plan[key])
    )


def _sample(pipeline: H3Pipeline, clip: Clip) -> None:
    assert clip.output is not None
    frames = clip.plan["settings"]["frames"]
    cached = "; its prompt's embeddings were cached" * clip.report["text_cached"]
    note(f"{clip.output}: {frames} frames, {frames / FRAMES_PER_SECOND:.2f} s{cached}")
    if frames not in TRAINED_FRAMES and not media.is_still(clip.output):
        note(f"warning: H3 was trained on {TRAINED_FRAMES[0]} to {TRAINED_FRAMES[-1]} frames")
    with ThreadPoolExecutor(1) as aside:
        aside.submit(media.warm_up)  # whatever it raises, writing raises too
        signals.run_interruptibly(lambda progress: pipeline._sample(clip, progress), sampling.StepPrinter())
    _avoid_other_clips(clip)
    pipeline._save(clip)
    sampling.note_accuracy(clip.report)


def _render(args: argparse.Namespace, pipeline: H3Pipeline, clip: Clip) -> Report:
    _avoid_other_clips(clip)
    try:
        with console.progress("decoding") as progress:
            report = pipeline._render(clip, progress)
    except BaseException:
        what = (
            "gives the frames that were sampled" if clip.finish.earlier or clip.finish.length else "finishes this clip"
        )
        note(f"the latents are kept: --decode {shlex.quote(clip.report['latents'])} {what}")
        raise
    _announce(args, report)
    return report


def _announce(args: argparse.Namespace, report: Report) -> None:
    for problem in report["sound"]["problems"]:
        note(f"warning: {report['output']}: {problem}")
    if not args.json:
        print(f"wrote {report['output']}", flush=True)
