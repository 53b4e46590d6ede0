"""Sample MiniMax-H3 video and audio latents.

Writes the tensors `video` and `audio`, with the settings as metadata. The text is stored embeddings, or random ones.
"""

import argparse
import json
import os
import signal
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from halfbyte import _console, _core, _flags
from halfbyte._console import Progress, note
from halfbyte._core import Error, format_bytes
from halfbyte._h3 import H3Model, Report, SampleOptions

_ORDERS = ["banded", "interleaved"]
_FUSIONS = ["modulate_fusion", "swiglu_fusion", "lora_producer_fusion"]
_COMPARISON_KEYS = (
    *("device", "resolution", "frames", "steps", "feature", "seed"),
    *("baseline_seconds", "candidate_seconds", "improvement_percent"),
    *("video_equal", "audio_equal", "equal", "video_max_abs", "audio_max_abs"),
    *("reference_checksums", "candidate_checksums"),
)
_SECONDS_TO_STOP = 1.0


@dataclass
class _Lora:
    path: str = ""
    strength: float = 1.0
    alpha: float | None = None
    qkv_order: str | None = None
    time_grid: str | None = None


class _AddLora(argparse.Action):
    """`args.loras[0]` is no LoRA: it holds the settings given before the first, which all start from."""

    def __call__(self, parser: Any, args: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        path, _, strength = value.rpartition(":")
        if not path or Path(value).exists():
            path, strength = value, "1"
        try:
            args.loras.append(replace(args.loras[0], path=path, strength=float(strength)))
        except ValueError:
            raise argparse.ArgumentError(self, f"{value} is no file, and {strength!r} is no strength") from None


class _SetLastLora(argparse.Action):
    def __call__(self, parser: Any, args: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        setattr(args.loras[-1], self.dest.removeprefix("lora_"), value)


def _condition(text: str) -> tuple[str, str]:
    kind, _, path = text.partition(":")
    if not path:
        raise argparse.ArgumentTypeError(f"expected KIND:FILE, not {text}")
    return kind, path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _flags.add_model(parser)
    parser.add_argument("-o", "--output", metavar="FILE", help="the .safetensors file to write")
    _add_clip(parser)
    _add_loras(parser)
    group = parser.add_argument_group("fusions (all are on by default, and none changes a bit)")
    group.add_argument(
        "--no-fusion", action="append", default=[], choices=_FUSIONS, metavar="NAME", help="turn one off"
    )
    group.add_argument("--compare-fusion", choices=_FUSIONS, help="sample with it off and on; exit 1 if they differ")
    group.add_argument("--warmup-steps", type=_flags.integer(0), default=1, metavar="N", help="each way; default: 1")
    about = "in the first step, check sampled rows of every 8-bit operation; exit 1 if one is out of bounds"
    parser.add_argument("--audit", action="store_true", help=about)
    parser.add_argument("--report", metavar="FILE", help="write the JSON report here, even if the run fails")
    _flags.add_h3(parser)
    _flags.add_compute(parser)


def _add_clip(parser: argparse.ArgumentParser) -> None:
    usual = _core.SampleRequest()
    count = _flags.integer(1)
    group = parser.add_argument_group("what to sample")

    def add(name: str, about: str, **how: Any) -> None:
        default = getattr(usual, name.replace("-", "_"))
        group.add_argument(f"--{name}", default=default, help=f"{about}default: {default}", **how)

    add("width", "a multiple of 32; ", type=count, metavar="W")
    add("height", "a multiple of 32; ", type=count, metavar="H")
    add("frames", "at 24 a second, rounded up to 17n + 5; ", type=count, metavar="F")
    add("steps", "model calls; ", type=count, metavar="N")
    add("seed", "", type=_flags.integer(0, 2**63 - 1), metavar="S")
    add("sampler", "", choices=["res_multistep", "euler"])
    group.add_argument("--schedule", choices=["simple", "linspace"], help="default: simple, or linspace for euler")
    add("shift-video", "", type=float, metavar="X")
    add("shift-audio", "", type=float, metavar="X")
    text = group.add_mutually_exclusive_group()
    text.add_argument("--text", metavar="FILE", help="safetensors with `text` [tokens, width] and perhaps `text_tags`")
    text.add_argument("--text-tokens", type=count, metavar="L", help=f"random text; default: {usual.text_tokens}")
    about = "latents `video` and `audio` as a first or last frame, or as an image, audio or video reference"
    group.add_argument("--condition", action="append", type=_condition, metavar="KIND:FILE", help=about)


def _add_loras(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("LoRAs (a setting applies to the --lora before it, or to all if it comes first)")
    parser.set_defaults(loras=[_Lora()])
    group.add_argument("--lora", action=_AddLora, metavar="FILE[:STRENGTH]", help="may be repeated")
    group.add_argument("--lora-alpha", action=_SetLastLora, type=float, metavar="A", help="overrides the file's")
    group.add_argument("--lora-qkv-order", action=_SetLastLora, choices=_ORDERS, help="of the rows of a fused B")
    group.add_argument(
        "--time-grid", action=_SetLastLora, metavar="FILE", help="for full-width AdaLN on a pruned model"
    )


def run(args: argparse.Namespace) -> int:
    if not args.output and not args.compare_fusion:
        raise Error("sample needs -o FILE, the file to write the latents to")
    if args.loras == args.loras[:1] != [_Lora()]:
        raise Error("--lora-alpha, --lora-qkv-order and --time-grid need a --lora")
    _check_outputs(args)
    known: Report = dict.fromkeys(_COMPARISON_KEYS) if args.compare_fusion else {}
    try:
        report = _sample(args, known)
    except (Error, OSError) as error:
        _write_report(args, {**known, "error": str(error)})
        raise
    _write_report(args, report)
    _console.note_run(report["run"])
    _note_accuracy(report)
    if args.json:
        _console.print_json(report)
    else:
        _print_result(report)
    return 0 if report.get("equal", True) and not report.get("audit", {}).get("first_out_of_bounds") else 1


def _check_outputs(args: argparse.Namespace) -> None:
    inputs = [args.model, args.text, *(path for _, path in args.condition or ())]
    inputs += [path for lora in args.loras for path in (lora.path, lora.time_grid)]
    if Path(args.model).is_dir():
        inputs += Path(args.model).iterdir()
    taken = {os.path.realpath(path) for path in inputs if path}
    for output in filter(None, [args.output, args.report]):
        if os.path.realpath(output) in taken:
            raise Error(f"{output} is one of this run's other files; choose another name")
        taken.add(os.path.realpath(output))
        _core.require_writable(output)


def _sample(args: argparse.Namespace, known: Report) -> Report:
    """Adds to `known` what a report of a failure can say."""
    fusion = args.compare_fusion
    if fusion:
        known.update(
            feature=fusion, resolution=[args.width, args.height], steps=args.steps, seed=args.seed, equal=False
        )
    model = _open(args)
    options = {name: getattr(args, name, None) for name in SampleOptions.__annotations__}
    job = model._job(SampleOptions(**{**options, "conditions": args.condition}), None)  # type: ignore[typeddict-item]
    run = model._native.describe_run()
    known.update(job.settings, device=run.get("card", run["device"]))
    _note_plan(job.settings, run, model._native.plan(job, fusion))

    def work(progress: Progress) -> _core.SampleResult:
        if fusion:
            return model._native.compare_fusion(job, fusion, args.warmup_steps, progress)
        return model._native.sample(job, progress)

    result = _run_interruptibly(work, _StepPrinter())
    if args.output:
        result.save(args.output)
    return {**result.report, "output": args.output}


def _open(args: argparse.Namespace) -> H3Model:
    model = H3Model(_flags.model_path(args), _flags.choices(args))
    info = model.info
    note(f"MiniMax-H3{', pruned' * info['pruned']}: {info['blocks']} blocks of width {info['hidden']}")
    note(f"QKV order: {info['qkv_order']} ({info['qkv_evidence']})")
    for lora in args.loras[1:]:
        name = Path(lora.path).stem
        while name in model.loras:
            name += "+"
        settings = {key: value for key, value in vars(lora).items() if key != "path"}
        _note_receipt(model.load_lora(lora.path, name=name, **settings))
    for name in args.no_fusion:
        model.set_fusion(name, False)
    return model


def _note_receipt(receipt: Report) -> None:
    order = f", {receipt['qkv_order']} QKV" if receipt["qkv_order"] else ""
    note(
        f"LoRA {receipt['file']} ({receipt['dialect']} keys{order}), strength {receipt['strength']:g}: "
        f"{receipt['tensors_bound']} of {receipt['tensors_found']} tensors bound"
    )
    for group in receipt["groups"]:
        modules = f"{group['modules']} module{'s' * (group['modules'] != 1)}"
        note(f"  {modules} of rank {group['rank']}, scale {group['scale']:g} ({group['scale_source']})")


def _note_plan(settings: Mapping[str, Any], run: Mapping[str, Any], plan: Mapping[str, int]) -> None:
    note(
        "{width}x{height}x{frames}, {text_tokens} rows of {text} text, {rows:,} rows in all; {steps} steps of "
        "{sampler} ({schedule}, shifts {shift_video:g} and {shift_audio:g}), seed {seed}".format(**settings, **plan)
    )
    size = {name.removesuffix("_bytes"): format_bytes(count) for name, count in plan.items()}
    streamed = plan["blocks"] - plan["resident_blocks"]
    source = f"{size['pinned']} of pinned host memory" if plan["pinned_bytes"] else "the checkpoint"
    blocks = f"{plan['resident_blocks']} blocks resident" + f", {streamed} streamed from {source}" * (streamed > 0)
    how = f"{run['dtype']}, {run['precision']}, {run['attention']} attention"
    note(f"memory plan for {run['device']} ({how}): {size['total']} of {size['limit']}")
    note(f"  weights      {size['weight']:>9}  {blocks}")
    note(f"  adapters     {size['adapter']:>9}  with the norms")
    note(f"  activations  {size['work']:>9}")
    note(f"  runtime      {size['runtime']:>9}")


def _note_accuracy(report: Report) -> None:
    def errors(stage: Report) -> str:
        return ", ".join(
            f"{rows} {'NaN' if error is None else f'{error:.1%}'}" for rows, error in stage["errors"].items()
        )

    for layer in report["guarded"]:
        note(f"{layer['name']} is out of bounds in int8-hadamard ({errors(layer)}), and ran in {layer['recipe']}")
    if not (audit := report.get("audit")):
        return
    note(f"audit: {len(audit['stages'])} 8-bit operations checked in {audit['seconds']:.2f} s")
    for mode in dict.fromkeys(stage["mode"] for stage in audit["stages"]):
        stages = [stage for stage in audit["stages"] if stage["mode"] == mode]
        worst = max(stages, key=lambda stage: max(error or 0 for error in stage["errors"].values()))
        note(f"  worst in {mode}: {worst['name']} ({errors(worst)}; bound {worst['bound']:.0%})")
    for stage in audit["stages"]:
        if stage["name"] == audit["first_out_of_bounds"]:
            remedy = (
                "--attention exact" if stage["name"].endswith(".mixed") else "--recipe e4m3-token or --precision w4a16"
            )
            note(f"  first out of bounds: {stage['name']} in {stage['mode']} ({errors(stage)}); try {remedy}")


class _StepPrinter:
    """Prints a line for each step. The first one's time includes loading."""

    def __init__(self) -> None:
        self._done = 0
        self._since = time.monotonic()

    def __call__(self, done: int, total: int) -> None:
        if done == self._done:
            return
        seconds = time.monotonic() - self._since
        rest = "with loading" if done == 1 else f"{seconds * (total - done):.0f} s left"
        note(f"step {done}/{total}: {seconds:.2f} s, {rest}")
        self._done = done
        self._since += seconds


def _run_interruptibly(work: Callable[[Progress], _core.SampleResult], progress: Progress) -> _core.SampleResult:
    """Runs `work` on a thread, so that Ctrl-C need not wait for the end of a block, which takes a CPU minutes."""
    stopping = threading.Event()
    outcome: Future[_core.SampleResult] = Future()

    def on_block(done: int, total: int) -> None:
        if stopping.is_set():
            raise KeyboardInterrupt
        progress(done, total)

    def run_work() -> None:
        try:
            outcome.set_result(work(on_block))
        except BaseException as error:
            outcome.set_exception(error)

    worker = threading.Thread(target=run_work, daemon=True)
    try:
        worker.start()
        while not _is_done_within(outcome, 0.1):
            pass
    except KeyboardInterrupt:
        stopping.set()
        if not _is_done_within(outcome, _SECONDS_TO_STOP):
            # Nothing is being written, and the interpreter cannot shut down under a running kernel.
            note("\nhalfbyte: interrupted")
            os._exit(128 + signal.SIGINT)
        raise
    worker.join()
    return outcome.result()


def _is_done_within(outcome: Future[Any], seconds: float) -> bool:
    return bool(wait([outcome], seconds).done)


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
