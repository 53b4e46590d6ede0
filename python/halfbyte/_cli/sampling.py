"""What the `sample` and `video` commands share: flags, LoRAs and remarks."""

import argparse
import statistics
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from halfbyte import _core
from halfbyte._calls import Report
from halfbyte._cli import flags
from halfbyte._cli.console import figure, note
from halfbyte._core import Error, format_bytes
from halfbyte._h3 import H3Model


@dataclass
class Lora:
    path: str = ""
    strength: float = 1.0
    alpha: float | None = None
    qkv_order: str | None = None
    time_grid: str | None = None


class _AddLora(argparse.Action):
    """`args.loras[0]` is no LoRA: it holds the settings given before the first, which all start from."""

    def __call__(self, parser: Any, args: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        args.loras.append(replace(args.loras[0], path=value[0], strength=value[1]))


class _SetLastLora(argparse.Action):
    def __call__(self, parser: Any, args: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        setattr(args.loras[-1], self.dest.removeprefix("lora_"), value)


def add_clip(parser: argparse.ArgumentParser, otherwise: Mapping[str, str] | None = None) -> argparse._ArgumentGroup:
    """The flags named in `otherwise` default to None, and it says what they then follow."""
    usual = _core.SampleRequest()
    count = flags.integer(1)
    group = parser.add_argument_group("what to sample")

    def add(name: str, about: str, **how: Any) -> None:
        default = getattr(usual, name.replace("-", "_"))
        source = (otherwise or {}).get(name)
        about += f"default: {source}, or {default}" if source else f"default: {default}"
        group.add_argument(f"--{name}", default=None if source else default, help=about, **how)

    add("width", "a multiple of 32; ", type=count, metavar="W")
    add("height", "a multiple of 32; ", type=count, metavar="H")
    add("frames", "at 24 a second, rounded up to 17n + 5; ", type=count, metavar="F")
    add("seed", "", type=flags.integer(0, 2**63 - 1), metavar="S")
    _add_schedule(parser.add_argument_group("the schedule (by default, what the model or a LoRA declares)"))
    _add_speed_ups(parser.add_argument_group("speed-ups that change the clip"))
    about = "check sampled rows of every 8-bit or sparse operation once; exit 1 if one is out of bounds"
    parser.add_argument("--audit", action="store_true", help=about)
    return group


def _levels(text: str) -> list[float]:
    try:
        return [float(level) for level in text.strip("[], ").split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected numbers such as 1,0.7,0.4,0.15, not {text}") from None


def _add_schedule(group: argparse._ArgumentGroup) -> None:
    about = f"model calls; default: {_core.USUAL_STEPS}"
    flags.add_integer(group, "--steps", "N", about)
    about = "default: res_multistep, or euler for a model with noise levels of its own"
    group.add_argument("--sampler", choices=_core.SAMPLERS, help=about)
    group.add_argument("--schedule", choices=_core.SCHEDULES, help="default: simple, or linspace for euler")
    about = "each step's noise level before the shift, from 1 down"
    group.add_argument("--sigmas", type=_levels, metavar="B,B,...", help=about)
    group.add_argument("--shift-video", type=float, metavar="X", help="default: 12")
    group.add_argument("--shift-audio", type=float, metavar="X", help="default: 3")
    about = "a distilled model's noise levels, shifts and sparsity"
    group.add_argument("--preset", choices=_core.preset_names(), help=about)


def _add_speed_ups(group: argparse._ArgumentGroup) -> None:
    about = "turn on all that suit this model and GPU, and 8-bit attention"
    group.add_argument("--fast", action="store_true", default=None, help=about)
    flags.add_sparse(group)
    group.add_argument("--sol-tau", type=float, metavar="X", help="higher skips more; default: 1")
    about = "the share of video tiles to skip; default: the model's"
    group.add_argument("--vsa-sparsity", type=float, metavar="X", help=about)
    about = f"skip a step's other blocks when its first barely changed; default threshold: {_core.USUAL_STEP_CACHE}"
    usual = _core.USUAL_STEP_CACHE
    group.add_argument("--step-cache", nargs="?", const=usual, type=float, metavar="THRESHOLD", help=about)


def add_loras(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("LoRAs (a setting applies to the --lora before it, or to all if it comes first)")
    parser.set_defaults(loras=[Lora()])
    about = "a file, a name in ComfyUI's loras, a PEFT folder or that of a `train` run; may be repeated"
    group.add_argument("--lora", action=_AddLora, type=flags.lora, metavar="FILE[:STRENGTH]", help=about)
    about = "the alpha that it was trained with; default: the file's"
    group.add_argument("--lora-alpha", action=_SetLastLora, type=float, metavar="A", help=about)
    about = "the order of the rows in its factor B for qkv_proj"
    group.add_argument("--lora-qkv-order", action=_SetLastLora, choices=flags.OPTIONS["qkv_order"]["names"], help=about)
    about = "for an AdaLN LoRA on a pruned model: the full model, or its silu_t_emb_grid; default: one nearby"
    group.add_argument("--time-grid", action=_SetLastLora, metavar="FILE", help=about)


def check_loras(args: argparse.Namespace) -> None:
    if args.loras == args.loras[:1] != [Lora()] and not getattr(args, "prompts", None):
        raise Error("--lora-alpha, --lora-qkv-order and --time-grid need a --lora")


def note_model(model: H3Model) -> None:
    info = model.info
    kind = f"MiniMax-H3{', pruned' * info['pruned']}{', FastH3' * info['gates']}"
    note(f"{kind}: {info['blocks']} blocks of width {info['hidden']}")
    note(f"QKV order: {info['qkv_order']} ({info['qkv_evidence']})")


def set_up(model: H3Model, args: argparse.Namespace) -> None:
    """Says what the denoiser is, and gives it the LoRAs of `add_loras`."""
    note_model(model)
    model._lora_defaults = {key: value for key, value in vars(args.loras[0]).items() if key not in ("path", "strength")}
    for lora in args.loras[1:]:
        lora.path = model._find_lora(lora.path)
        settings = {key: value for key, value in vars(lora).items() if key != "path"}
        note_receipt(model.load_lora(lora.path, name=model._unused_lora_name(lora.path), **settings))


def note_receipt(receipt: Report) -> None:
    order = f", {receipt['qkv_order']} QKV" if receipt["qkv_order"] else ""
    note(
        f"LoRA {receipt['file']} ({receipt['dialect']} keys{order}), strength {receipt['strength']:g}: "
        f"{receipt['tensors_bound']} of {receipt['tensors_found']} tensors bound"
    )
    if receipt.get("time_grid"):
        note(f"  time grid from {receipt['time_grid']}")
    for group in receipt["groups"]:
        modules = f"{group['modules']} module{'s' * (group['modules'] != 1)}"
        note(f"  {modules} of rank {group['rank']}, scale {group['scale']:g} ({group['scale_source']})")


def note_plan(
    settings: Mapping[str, Any], notes: Iterable[str], run: Mapping[str, Any], plan: Mapping[str, int]
) -> None:
    note(
        "{width}x{height}x{frames}, {text_tokens} rows of {text} text, {rows:,} rows in all; {steps} steps of "
        "{sampler} ({schedule}, shifts {shift_video:g} and {shift_audio:g}), seed {seed}".format(**settings, **plan)
    )
    if "sparse" in settings:
        knob = "tau {sol_tau:g}" if settings["sparse"] == "sol" else "sparsity {vsa_sparsity:g}"
        note(f"sparse attention: {{sparse}}, {knob}".format(**settings))
    for text in notes:
        note(text)
    note_memory({**run, "attention": settings.get("attention", run["attention"])}, plan)


def note_memory(run: Mapping[str, Any], plan: Mapping[str, int]) -> None:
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


def is_in_bounds(report: Report) -> bool:
    return not report.get("audit", {}).get("first_out_of_bounds")


def note_accuracy(report: Report) -> None:
    def errors(stage: Report, key: str = "errors") -> str:
        return ", ".join(f"{rows} {figure(error, '.1%')}" for rows, error in stage[key].items())

    def worst_of(stages: list[Report], key: str) -> Report:
        return max(stages, key=lambda stage: max(error or 0 for error in stage[key].values()))

    if report["sparse"] != "none":
        note(f"density: {report['density']:.1%} in sparse calls, {statistics.fmean(report['step_density']):.1%} in all")
    if "step_cache" in report:
        note(f"the step cache served {len(report['cached_steps'])} of {report['steps']} steps")
    for stage in report["guarded"]:
        note(f"{stage['name']} is out of bounds in {stage['was']} ({errors(stage)}), and ran in {stage['recipe']}")
    if not (audit := report.get("audit")):
        return
    note(f"audit: {len(audit['stages'])} 8-bit or sparse operations checked in {audit['seconds']:.2f} s")
    for mode in dict.fromkeys(stage["mode"] for stage in audit["stages"]):
        stages = [stage for stage in audit["stages"] if stage["mode"] == mode]
        worst = worst_of(stages, "errors")
        note(f"  worst in {mode}: {worst['name']} ({errors(worst)}; bound {worst['bound']:.0%})")
        if "from_dense" in worst:
            far = worst_of(stages, "from_dense")
            note(f"  furthest from dense attention: {far['name']} ({errors(far, 'from_dense')})")
    for stage in audit["stages"]:
        if stage["name"] == audit["first_out_of_bounds"]:
            remedy = (
                "--attention exact" if stage["name"].endswith(".mixed") else "--recipe e4m3-token or --precision w4a16"
            )
            note(f"  first out of bounds: {stage['name']} in {stage['mode']} ({errors(stage)}); try {remedy}")


class StepPrinter:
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
