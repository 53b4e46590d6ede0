"""Sample MiniMax-H3 video and audio latents.

Writes the tensors `video` and `audio`, with the settings as metadata. The text is stored embeddings, or random ones.
"""

import argparse
import json
import os
from functools import partial
from pathlib import Path
from typing import Any

from halfbyte import _core
from halfbyte._calls import Report
from halfbyte._cli import console, flags, sampling, signals
from halfbyte._comfy_folders import ComfyFolders
from halfbyte._core import Error, format_bytes
from halfbyte._h3 import H3Model, SampleOptions, paths_among

_COMPARISON_KEYS = (
    *("device", "resolution", "frames", "steps", "feature", "seed"),
    *("baseline_seconds", "candidate_seconds", "improvement_percent"),
    *("video_equal", "audio_equal", "equal", "video_max_abs", "audio_max_abs"),
    *("reference_checksums", "candidate_checksums"),
)


def _condition(text: str) -> tuple[str, str]:
    kind, _, path = text.partition(":")
    if not path:
        raise argparse.ArgumentTypeError(f"expected KIND:FILE, not {text}")
    return kind, path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument("-o", "--output", metavar="FILE", help="the .safetensors file to write")
    _add_text(sampling.add_clip(parser))
    sampling.add_loras(parser)
    group = parser.add_argument_group("fusions (all are on by default, and none changes a bit)")
    flags.add_repeated(group, "--no-fusion", "NAME", "turn off one of those below", choices=_core.FUSIONS)
    about = "sample with it off and on; exit 1 if they differ"
    group.add_argument("--compare-fusion", choices=_core.FUSIONS, help=about)
    flags.add_integer(group, "--warmup-steps", "N", "untimed steps before each side of --compare-fusion", 1, least=0)
    parser.add_argument("--report", metavar="FILE", help="write the JSON report here, even if the run fails")
    flags.add_options(parser, "video", "memory")


def _add_text(group: argparse._ArgumentGroup) -> None:
    text = group.add_mutually_exclusive_group()
    about = "safetensors with `text` [tokens, width] and optionally `text_tags`"
    text.add_argument("--text", metavar="FILE", help=about)
    about = f"random text; default: {_core.SampleRequest().text_tokens}"
    flags.add_integer(text, "--text-tokens", "L", about)
    about = (
        "latents `video` and `audio` as a first or last frame, a guide (48:FILE), or an image, audio or video reference"
    )
    group.add_argument("--condition", action="append", type=_condition, metavar="KIND:FILE", help=about)


def run(args: argparse.Namespace) -> int:
    if not args.output and not args.compare_fusion:
        raise Error("sample needs -o FILE, the file to write the latents to")
    sampling.check_loras(args)
    _check_outputs(args, os.path.expanduser(args.model))  # noqa: PTH111 (never raises)
    known: Report = dict.fromkeys(_COMPARISON_KEYS) if args.compare_fusion else {}
    try:
        with signals.unwinding_on_sigterm():
            report = _sample(args, known)
    except (Error, OSError) as error:
        _write_report(args, {**known, "error": str(error)})
        raise
    _write_report(args, report)
    console.note_run(report["run"])
    sampling.note_accuracy(report)
    console.print_report(report, args.json, _print_result)
    return 0 if report.get("equal", True) and sampling.is_in_bounds(report) else 1


def _check_outputs(args: argparse.Namespace, model: str) -> None:
    inputs = [args.text, *(path for _, path in args.condition or ())]
    inputs += [path for lora in args.loras for path in (lora.path, lora.time_grid)]
    if model and _core.is_pipeline_folder(model):
        inputs += [folder for folder in Path(model).iterdir() if folder.is_dir()]
    if args.output and args.report and os.path.realpath(args.output) == os.path.realpath(args.report):
        raise Error(f"{args.report} cannot hold both the latents and the report; choose another name")
    for output in filter(None, [args.output, args.report]):
        _core.require_writable(output, [model, *paths_among(inputs)])


def _sample(args: argparse.Namespace, known: Report) -> Report:
    """Adds to `known` what a report of a failure can say."""
    fusion = args.compare_fusion
    if fusion:
        known.update(
            feature=fusion, resolution=[args.width, args.height], steps=args.steps, seed=args.seed, equal=False
        )
    comfy = ComfyFolders.around(Path(args.model).expanduser())
    args.model = flags.denoiser_in(args) or args.model
    path = flags.model_path(args)
    for lora in args.loras[1:]:
        lora.path = comfy.find_lora(lora.path)
    try:
        _check_outputs(args, str(path))
    except Error:
        args.report = None  # it may be what was refused
        raise
    model = H3Model(path, flags.load_options(args), comfy)
    sampling.set_up(model, args)
    for name in args.no_fusion:
        model.set_fusion(name, False)
    run = model.describe_run()
    known["device"] = run.get("card", run["device"])

    def on_plan(plan: Report) -> None:
        known.update(plan["settings"])
        sampling.note_plan(plan["settings"], plan["notes"], run, plan["memory"])

    options: Any = {name: getattr(args, name, None) for name in SampleOptions.__annotations__}
    options |= {"conditions": args.condition, "output": args.output or None, "on_plan": on_plan}
    job = partial(model.compare_fusion, fusion, warmup_steps=args.warmup_steps) if fusion else model.sample
    report = signals.run_interruptibly(
        lambda on_block: job(on_block=on_block, **options), sampling.StepPrinter(), saves=True
    )
    del report["video"], report["audio"]
    return {**report, "output": args.output}


def _write_report(args: argparse.Namespace, report: Report) -> None:
    if args.report:
        _core.write_text_file(args.report, json.dumps(report, indent=2) + "\n")


def _print_result(report: Report) -> None:
    if "feature" in report:
        differences = f"video by up to {report['video_max_abs']:.3g}, audio by up to {report['audio_max_abs']:.3g}"
        verdict = "the latents are bit-equal" if report["equal"] else f"the latents DIFFER: {differences}"
        print(f"{report['feature']}: {verdict}")
        times = "{baseline_seconds:.2f} s off, {candidate_seconds:.2f} s on: {improvement_percent:.1f}% saved"
        print(times.format(**report))
    seconds = report["seconds"] / report["steps"]
    print(f"{seconds:.2f} s a step; peak memory {format_bytes(report['peak_bytes'])}")
    if report["output"]:
        print(f"wrote {report['output']}")
