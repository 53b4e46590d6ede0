"""Train a LoRA for MiniMax-H3 on a folder of clips, or check with --probe that this machine can.

MODEL is as for `video`; for --probe it may also be a file that holds one block. Under torchrun, each process takes its
own clips of every step.
"""

import argparse
import fcntl
import os
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from halfbyte import _core
from halfbyte._calls import Report
from halfbyte._cli import console, flags, sampling, signals
from halfbyte._cli.console import note
from halfbyte._cli.training import data, inputs, probe, ranks, records
from halfbyte._cli.training.loop import OUTPUTS, Loop
from halfbyte._cli.training.samples import Samples
from halfbyte._core import Error, format_bytes
from halfbyte._h3 import H3Model
from halfbyte._video import parts
from halfbyte._video.prompt_file import read_prompts, shows_pictures

_SETTINGS = {
    "steps": "of the optimiser, in all",
    "rank": "of the LoRA",
    "alpha": "the update is alpha / rank * B A",
    "learning_rate": "of AdamW",
    "warmup_steps": "over which the rate rises",
    "weight_decay": "of AdamW",
    "max_grad_norm": "gradients are scaled down to it, or not at all for 0",
    "accumulate": "clips in a step, for each process",
    "guidance": "the scale of the guidance-preserving loss, or 1 for the plain loss",
    "guidance_from": "the level of noise, before the shifts, below which the loss is plain",
    "audio_weight": "of the sound's loss",
    "shift_video": "how far the video's noise leans towards high levels",
    "shift_audio": "the same for the sound's noise",
    "seed": "of the initial values, the order and the noise",
    "width": "clips keep their proportions, and shrink to width x height pixels in all",
    "height": "a multiple of 32, as the width is",
    "frames": "the most to take from a clip's start, at 24 a second, rounded up to 17n + 5",
    "save_every": "steps",
    "validate_every": "steps, or 0 for never",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    job = parser.add_mutually_exclusive_group(required=True)
    job.add_argument("--data", metavar="DIR", help="clips and stills, each with its caption in a .txt beside it")
    job.add_argument("--probe", action="store_true", help="two steps on one block; exit 1 if its gradients are wrong")
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help="the folder for the LoRA and the log")
    flags.add_integer(parser, "--block", "N", "for --probe; default: MODEL's first", least=0)
    parser.add_argument("--resume", action="store_true", help="go on from the output's checkpoint, if it has one")
    parser.add_argument("--validation-data", metavar="DIR", help="held-out clips; default: some of the training clips")
    about = "a file of prompts as for `video`; each save renders them into DIR/samples"
    parser.add_argument("--sample-prompts", metavar="FILE", help=about)
    parser.add_argument("--cache", metavar="DIR", help="of latents and captions; default: ~/.cache/halfbyte")
    group = parser.add_argument_group("settings (--resume takes those left out from the checkpoint)")
    for name, usual in _core.usual_train_settings().items():
        is_count = isinstance(usual, int)
        group.add_argument(
            flags.flag_of(name),
            type=flags.integer(0, 2**53) if is_count else _finite,
            metavar="N" if is_count else "X",
            help=f"{_SETTINGS[name]}; default: {'the rank' if name == 'alpha' else format(usual, 'g')}",
        )
    flags.add_parts(parser)
    flags.add_options(parser, "video", "memory")


def _finite(text: str) -> float:
    if not abs(value := float(text)) < float("inf"):
        raise argparse.ArgumentTypeError(f"expected a finite number, not {text}")
    return value


def run(args: argparse.Namespace) -> int:
    with signals.unwinding_on_sigterm():
        if not args.probe:
            return _train(args)
        for name in (_SETTINGS.keys() - {"seed"}) | {"resume", "validation_data", "sample_prompts", "cache"}:
            if getattr(args, name) is not None and getattr(args, name) is not False:
                raise Error(f"the probe is always the same, so {flags.flag_of(name)} does not apply to it")
        records.require_own(Path(args.output))
        return probe.run(args)


def _train(args: argparse.Namespace) -> int:
    if args.block is not None:
        raise Error("--block is for --probe; --data trains every block")
    folder = Path(args.output)
    with ranks.joining(*flags.take_rank(args)) as own, ExitStack() as stack:
        if own.count > 1:  # each rank tries the folder, and one that had made it would remove it under the others
            folder.mkdir(parents=True, exist_ok=True)
        given = flags.given(args, *_SETTINGS)
        begun = _core.begin_train_run(args.output, given, args.resume)
        if args.resume and not begun["resumes"]:
            note(f"{folder} has no checkpoint, so the run starts from the beginning")
        inputs.inherit_flags(args, begun["inputs"])
        trainer, made_from, samples = _prepare(args, begun, own)
        if own.is_first:
            stack.enter_context(_owning(folder))
            if _core.begin_train_run(args.output, given, args.resume) != begun:
                raise Error(f"another run has saved into {folder} while this one was preparing")
        if begun["resumes"]:
            trainer.resume(args.output)
        own.require_agreement(trainer.steps_done, "the step to start from")
        if own.is_first:
            _note_start(trainer.describe(), begun["settings"], trainer.steps_done)
        report = Loop(trainer, begun, made_from, folder, own, samples).run()
    if report:
        console.note_run(report["run"])
        if args.json:
            console.print_json(report)
        else:
            print(f"{report['steps_done']} steps; peak memory {format_bytes(report['peak_bytes'])}")
            print("wrote {comfyui} for ComfyUI and halfbyte, and {diffusers}".format(**report["files"]))
    return 0


def _prepare(args: argparse.Namespace, begun: Report, own: ranks.Ranks) -> tuple[_core.Trainer, Report, Samples | None]:
    """Also returns what the run is made from, and for the first rank its samples."""
    from halfbyte._cli.training.encoding import Encoder  # it imports av, Pillow and NumPy, which the probe does without

    settings = begun["settings"]
    faults: list[str] = []
    sources = data.list_sources(Path(args.data), Path(args.validation_data) if args.validation_data else None, faults)
    prompts = read_prompts(Path(args.sample_prompts)) if args.sample_prompts else []
    found = flags.find_parts(args, parts.PARTS, with_pictures=False)
    if found.is_for_references:
        note("warning: by its name this denoiser is for references; the FL2VA one is for prompts and keyframes")
    read = [str(path) for source in sources for path in (source.path, source.path.with_suffix(".txt"))]
    for name in OUTPUTS:
        _core.require_writable(str(Path(args.output, name)), [*found.paths.values(), *filter(str.isprintable, read)])
    if not begun["resumes"]:
        records.require_own(Path(args.output))
    asked = _core.for_training(flags.load_options(args))
    model = H3Model(Path(found.paths["denoiser"]), asked)
    sampling.note_model(model)
    _core.require_trainable(model._native)
    samples = None
    if prompts and own.is_first:
        seeing = flags.find_parts(args, parts.PARTS, with_pictures=True) if shows_pictures(prompts) else found
        samples = Samples(prompts, seeing, args, settings)
    elif begun["resumes"] and own.is_first and Path(args.output, "samples").is_dir():
        note("no samples are made from here on without --sample-prompts")
    cache = Path(args.cache).expanduser() if args.cache else parts.usual_cache()
    encoder = Encoder(found, model._native, asked, settings, cache, own)
    made_from = inputs.describe(args, model, encoder.check(sources, faults))
    inputs.require_same(Path(args.output), begun["inputs"], made_from)
    listing = repr((settings, made_from["contents"], len(sources)))
    own.require_agreement(zlib.crc32(listing.encode()), "the settings, the data or the model")
    examples, blank = encoder.encode()
    with console.progress("loading") as progress:
        trainer = _core.Trainer(model._native, settings, examples, blank, own.rank, own.count, own.add_up, progress)
    if trainer.silent_examples:
        note(f"{trainer.silent_examples} of {len(examples)} have no sound, and add no audio loss")
    return trainer, made_from, samples


@contextmanager
def _owning(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Error(f"another run is training into {folder}") from None
        except OSError:
            pass  # some network file systems have no locks
        yield
    finally:
        os.close(handle)


def _note_start(about: Report, settings: Report, steps_done: int) -> None:
    loss = "the plain loss" if settings["guidance"] == 1 else f"guidance {settings['guidance']:g}"
    note(
        f"rank {settings['rank']}, {about['trained_parameters']:,} values, {loss}, {about['batch']} clip(s) a step "
        f"of up to {about['plan']['rows']:,} rows; from step {steps_done} to {settings['steps']}"
    )
    sampling.note_memory(about["run"], about["plan"])
