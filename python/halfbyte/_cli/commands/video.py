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

from halfbyte import _core, _hub
from halfbyte._calls import Report
from halfbyte._cli import console, flags, sampling, signals
from halfbyte._cli.clip_identity import Identifier
from halfbyte._cli.console import note
from halfbyte._core import FRAMES_PER_SECOND, Error, format_bytes
from halfbyte._video import decoding, media, outputs, parts
from halfbyte._video.pipeline import Clip, H3Pipeline, VideoOptions
from halfbyte._video.prompt_file import Entry, read_prompts

_TRAINED_FRAMES = range(124, 363)
# The text encoder runs once for this many clips, whose embeddings and keyframes wait on the host.
_CLIPS_AT_ONCE = 32
_ANY_SHAPE = media.Shape(width=32, height=32, sample_rate=32000)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", type=flags.text, metavar="TEXT", help="what the clip shows, and how it sounds")
    source.add_argument("--prompts", metavar="FILE", help="text, .jsonl or .json; torchrun's ranks share them out")
    source.add_argument("--decode", metavar="FILE", help="latents from `video` or `sample`; needs only the VAEs")
    about = "an .mp4, or a .y4m, which gets a .wav beside it; for --prompts, a folder or such a name to number"
    parser.add_argument("-o", "--output", required=True, metavar="PATH", help=about)
    parser.add_argument("--skip-existing", action="store_true", help="skip clips already made from the same inputs")
    canvas = "in the keyframe's proportions"
    group = sampling.add_clip(parser, {"width": canvas, "height": canvas})
    group.add_argument("--first-frame", metavar="PICTURE", help="a PNG or JPEG that the clip starts from")
    group.add_argument("--last-frame", metavar="PICTURE", help="a picture that the clip ends on")
    sampling.add_loras(parser)
    flags.add_parts(parser)
    cache = parser.add_argument_group("prompt embeddings").add_mutually_exclusive_group()
    cache.add_argument("--cache", default=True, metavar="DIR", help="shared with `train`; default: ~/.cache/halfbyte")
    cache.add_argument("--no-cache", dest="cache", action="store_false", help="neither read nor write any")
    flags.add_options(parser, "video", "memory")


def run(args: argparse.Namespace) -> int:
    sampling.check_loras(args)
    rank, world_size = flags.take_rank(args)
    with signals.unwinding_on_sigterm():
        work = _list_work(args)[rank::world_size]
        skipped: list[str] = []
        reports = [] if not work else _decode(args, skipped) if args.decode else _make_clips(args, work, skipped)
        if skipped or world_size > 1:
            note(f"rank {rank} of {world_size}: " * (world_size > 1) + f"{len(reports)} made, {len(skipped)} skipped")
    if args.json and (args.prompts or not reports):
        console.print_json({"clips": reports, "skipped": skipped, "rank": rank, "world_size": world_size})
    elif args.json:
        console.print_json(reports[0])
    return 0 if all(map(sampling.is_in_bounds, reports)) else 1


def _batch(args: argparse.Namespace) -> outputs.Batch:
    output = Path(args.output)
    return outputs.Batch(output, output.suffix.lower() in media.SUFFIXES)


def _list_work(args: argparse.Namespace) -> list[tuple[Entry, Path]]:
    if args.prompts is None:
        return [(Entry("", args.prompt or ""), Path(args.output))]
    return [(entry, _batch(args).path(entry.name)) for entry in read_prompts(Path(args.prompts))]


def _is_finished(output: Path, identity: outputs.Identity) -> bool:
    """For --skip-existing and a name that the user chose, where another clip can be neither skipped nor replaced."""
    if (found := outputs.identity_of(output)) not in (None, identity):
        raise Error(
            f"{output} differs from the clip asked for: it was made from another prompt, or other keyframes, parts, "
            "LoRAs or settings. Move it, or leave out --skip-existing to replace it"
        )
    return found is not None


def _decode(args: argparse.Namespace, skipped: list[str]) -> list[Report]:
    if args.first_frame or args.last_frame or args.width or args.height or args.loras[1:]:
        raise Error("--decode takes the latents as they are, so sizes, keyframes and LoRAs cannot apply")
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


def _make_clips(args: argparse.Namespace, work: Sequence[tuple[Entry, Path]], skipped: list[str]) -> list[Report]:
    given = flags.given(args, *VideoOptions.__annotations__)
    with_pictures = any((given | entry.options)[key] for entry, _ in work for key in ("first_frame", "last_frame"))
    if not all(entry.prompt.strip() for entry, _ in work):
        note("warning: a prompt is empty")
    with ThreadPoolExecutor(1) as aside:
        aside.submit(_core.warm_up, flags.load_options(args))  # whatever it raises, the pipeline raises too
        # These mistakes need not wait for a download.
        if _hub.hub_name(args.model):
            _core.choose_canvas(args.width, args.height, (16, 9))
        media.check(work[0][1], _ANY_SHAPE, [])
        pipeline = H3Pipeline(
            flags.find_parts(args, parts.PARTS, with_pictures=with_pictures), flags.load_options(args), args.cache
        )
    sampling.set_up(pipeline.denoiser, args)
    identify, batch = Identifier(pipeline, args), _batch(args)

    def prepare(entry: Entry, output: Path) -> Clip:
        options: Any = given | entry.options
        try:
            clip = pipeline._prepare(entry.prompt, output, options, args.prompts)
        except Error as error:
            raise Error(f"{entry.where}: {error}" if entry.where else str(error)) from None
        clip.identity, clip.is_numbered = identify(clip), entry.is_numbered
        return clip

    # Every entry is checked first, so that none fails after hours. Only the first group is kept meanwhile.
    waiting: list[tuple[Entry, Path]] = []
    clips: list[Clip] = []
    for job in work:
        clip = prepare(*job)
        if finished := _settle(args, clip, batch):
            skipped.append(str(finished))
        elif len(clips) < _CLIPS_AT_ONCE:
            clips.append(clip)
        else:
            waiting.append(job)
    reports: list[Report] = []
    while clips:
        reports += _make_group(args, pipeline, clips)
        clips, waiting = [prepare(*job) for job in waiting[:_CLIPS_AT_ONCE]], waiting[_CLIPS_AT_ONCE:]
    if reports:
        console.note_run(reports[-1]["run"])
    return reports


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
    plans = [pipeline._native.plan(clip.native) for clip in clips]
    decodes_at_once = all(plan["holds_both"] for plan in plans)
    _note_plan(pipeline, plans[0])
    with console.progress("encoding") as progress:
        if fault := signals.run_interruptibly(lambda report: pipeline._encode(clips, report), progress):
            note(fault)
    reports = []
    for clip, plan in zip(clips, plans, strict=True):
        _sample(pipeline, clip, plan["settings"]["frames"])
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
        note(f"the latents are kept: --decode {shlex.quote(clip.report['latents'])} finishes this clip")
        raise
    _announce(args, report)
    return report


def _announce(args: argparse.Namespace, report: Report) -> None:
    for problem in report["sound"]["problems"]:
        note(f"warning: {report['output']}: {problem}")
    if not args.json:
        print(f"wrote {report['output']}", flush=True)
