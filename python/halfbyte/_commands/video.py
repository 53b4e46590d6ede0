"""Make a clip with sound from a prompt, with MiniMax-H3.

MODEL is a diffusers or original folder, ComfyUI's models folder, one denoiser in either, or a Hub name.
The latents are saved beside each clip before they are decoded.
"""

import argparse
import shlex
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from halfbyte import _console, _core, _flags, _sampling, _signals
from halfbyte._calls import Report
from halfbyte._console import note
from halfbyte._core import FRAMES_PER_SECOND, Error, format_bytes
from halfbyte._video import decoding, media, parts
from halfbyte._video.pipeline import Clip, H3Pipeline, VideoOptions
from halfbyte._video.prompt_file import Entry, read_prompts

_TRAINED_FRAMES = range(124, 363)
# The text encoder runs once for this many clips, whose embeddings and keyframes wait on the host.
_CLIPS_AT_ONCE = 32
_ANY_SHAPE = media.Shape(width=32, height=32, sample_rate=32000)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _flags.add_model(parser)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", type=_flags.text, metavar="TEXT", help="what the clip shows, and how it sounds")
    source.add_argument("--prompts", metavar="FILE", help="text, .jsonl or .json; torchrun's ranks share them out")
    source.add_argument("--decode", metavar="FILE", help="latents from `video` or `sample`; needs only the VAEs")
    about = "an .mp4, or a .y4m, which gets a .wav beside it; for --prompts, a folder or such a name to number"
    parser.add_argument("-o", "--output", required=True, metavar="PATH", help=about)
    parser.add_argument("--skip-existing", action="store_true", help="leave clips that are there already as they are")
    canvas, shifts = "in the keyframe's proportions", "the folder's"
    group = _sampling.add_clip(
        parser, {"width": canvas, "height": canvas, "shift-video": shifts, "shift-audio": shifts}
    )
    group.add_argument("--first-frame", metavar="PICTURE", help="a PNG or JPEG that the clip starts from")
    group.add_argument("--last-frame", metavar="PICTURE", help="a picture that the clip ends on")
    _sampling.add_loras(parser)
    parts.add_flags(parser)
    cache = parser.add_argument_group("prompt embeddings").add_mutually_exclusive_group()
    cache.add_argument("--cache", default=True, metavar="DIR", help="shared with `train`; default: ~/.cache/halfbyte")
    cache.add_argument("--no-cache", dest="cache", action="store_false", help="neither read nor write any")
    _flags.add_h3(parser)
    _flags.add_compute(parser)


def run(args: argparse.Namespace) -> int:
    _sampling.check_loras(args)
    rank, world_size = _flags.take_rank(args)
    with _signals.unwinding_on_sigterm():
        work = _list_work(args)[rank::world_size]
        skipped = [str(output) for _, output in work if args.skip_existing and output.is_file()]
        done = set(skipped)
        work = [(entry, output) for entry, output in work if str(output) not in done]
        if skipped or world_size > 1:
            note(f"rank {rank} of {world_size}: " * (world_size > 1) + f"{len(work)} to make, {len(skipped)} skipped")
        reports = [] if not work else [_decode(args)] if args.decode else _make_clips(args, work)
    if args.json and (args.prompts or not reports):
        _console.print_json({"clips": reports, "skipped": skipped, "rank": rank, "world_size": world_size})
    elif args.json:
        _console.print_json(reports[0])
    return 0


def _list_work(args: argparse.Namespace) -> list[tuple[Entry, Path]]:
    output = Path(args.output)
    if args.prompts is None:
        return [(Entry("", args.prompt or ""), output)]
    is_pattern = output.suffix.lower() in media.SUFFIXES
    return [
        (entry, output.with_stem(f"{output.stem}-{entry.name}") if is_pattern else output / f"{entry.name}.mp4")
        for entry in read_prompts(Path(args.prompts))
    ]


def _decode(args: argparse.Namespace) -> Report:
    if args.first_frame or args.last_frame or args.width or args.height or args.loras[1:]:
        raise Error("--decode takes the latents as they are, so sizes, keyframes and LoRAs cannot apply")
    _core.read_settings(args.decode)  # before any download, as is the next
    media.check(Path(args.output), _ANY_SHAPE, [args.decode])
    found = parts.find_for(args, parts.DECODERS, with_pictures=False)
    decoder = _core.ClipDecoder(found.paths, _flags.choices(args))
    with _console.progress("decoding") as progress:
        report = decoding.decode(decoder, found, Path(args.decode), Path(args.output), progress)
    _announce(args, report)
    return report


def _make_clips(args: argparse.Namespace, work: Sequence[tuple[Entry, Path]]) -> list[Report]:
    flags = {name: getattr(args, name) for name in VideoOptions.__annotations__}
    with_pictures = any((flags | entry.options)[key] for entry, _ in work for key in ("first_frame", "last_frame"))
    if not all(entry.prompt.strip() for entry, _ in work):
        note("warning: a prompt is empty")
    with ThreadPoolExecutor(1) as aside:
        aside.submit(_core.warm_up, _flags.choices(args))  # whatever it raises, the pipeline raises too
        # These mistakes need not wait for a download.
        _core.choose_canvas(args.width, args.height, (16, 9))
        media.check(work[0][1], _ANY_SHAPE, [])
        pipeline = H3Pipeline(
            parts.find_for(args, parts.PARTS, with_pictures=with_pictures), _flags.choices(args), args.cache
        )
    _sampling.set_up(pipeline.denoiser, args)

    def prepare(entry: Entry, output: Path) -> Clip:
        options: Any = flags | entry.options
        try:
            return pipeline._prepare(entry.prompt, output, options, args.prompts)
        except Error as error:
            raise Error(f"{entry.where}: {error}" if entry.where else str(error)) from None

    for entry, output in work[_CLIPS_AT_ONCE:]:  # so that none fails after hours
        prepare(entry, output)
    reports = []
    for first in range(0, len(work), _CLIPS_AT_ONCE):
        reports += _make_group(args, pipeline, [prepare(*job) for job in work[first : first + _CLIPS_AT_ONCE]])
    _console.note_run(reports[-1]["run"])
    return reports


def _make_group(args: argparse.Namespace, pipeline: H3Pipeline, clips: list[Clip]) -> list[Report]:
    """Where the denoiser and the video decoder do not fit together, decoding waits, so that each is loaded once."""
    plans = [pipeline._native.plan(clip.native) for clip in clips]
    decodes_at_once = all(plan["holds_both"] for plan in plans)
    _note_plan(pipeline, plans[0])
    with _console.progress("encoding") as progress:
        if fault := _sampling.run_interruptibly(lambda report: pipeline._encode(clips, report), progress):
            note(fault)
    reports = []
    for clip, plan in zip(clips, plans, strict=True):
        _sample(pipeline, clip, plan["settings"]["frames"])
        if decodes_at_once:
            reports.append(_render(args, pipeline, clip))
    return reports or [_render(args, pipeline, clip) for clip in clips]


def _note_plan(pipeline: H3Pipeline, plan: Report) -> None:
    _sampling.note_plan(
        plan["settings"] | {"text": "encoded"}, pipeline.denoiser._native.describe_run(), plan["sampling"]
    )
    phases = {"the text encoder": "text_bytes", "keyframes": "keyframe_bytes", "decoding": "decoding_bytes"}
    note(
        "  at other times, up to "
        + ", ".join(f"{format_bytes(plan[key])} for {name}" for name, key in phases.items() if plan[key])
    )


def _sample(pipeline: H3Pipeline, clip: Clip, frames: int) -> None:
    cached = "; its prompt's embeddings were cached" * clip.report["text_cached"]
    note(f"{clip.output}: {frames} frames, {frames / FRAMES_PER_SECOND:.2f} s{cached}")
    if frames not in _TRAINED_FRAMES:
        note(f"warning: H3 was trained on {_TRAINED_FRAMES[0]} to {_TRAINED_FRAMES[-1]} frames")
    _sampling.run_interruptibly(lambda progress: pipeline._sample(clip, progress), _sampling.StepPrinter())
    pipeline._save(clip)
    _sampling.note_accuracy(clip.report)


def _render(args: argparse.Namespace, pipeline: H3Pipeline, clip: Clip) -> Report:
    try:
        with _console.progress("decoding") as progress:
            report = pipeline._render(clip, progress)
    except BaseException:
        note(f"the latents are kept: --decode {shlex.quote(clip.report['latents'])} finishes this clip")
        raise
    _announce(args, report)
    return report


def _announce(args: argparse.Namespace, report: Report) -> None:
    for problem in report["sound"]["problems"]:
        note(f"warning: {report['output']}: {problem}")
    if not args.json:
        print(f"wrote {report['output']}", flush=True)
