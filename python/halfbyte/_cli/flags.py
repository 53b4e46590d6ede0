"""Flags that several commands share."""

import argparse
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from halfbyte import _core, _hub
from halfbyte._cli import console
from halfbyte._core import Error
from halfbyte._language import LanguageModel
from halfbyte._text import decode_text
from halfbyte._video import parts


def integer(least: int, most: int = 2**31 - 1) -> Callable[[str], int]:
    """An argparse type for whole numbers within bounds."""

    def whole_number(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"expected {least} to {most}, not {text}")
        return int(text)

    return whole_number


def text(word: str) -> str:
    """An argparse type for a prompt, which is often a file's content, as in "$(cat prompt.txt)"."""
    try:
        decoded = decode_text(word.encode(errors="surrogateescape"), "the value")
    except Error as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    # The shell drops a file's last newlines, but not the carriage returns between them.
    return decoded.rstrip("\n") if word.endswith("\r") else decoded


def add_model(parser: argparse.ArgumentParser) -> None:
    """MODEL, `--revision` and `--layout`."""
    parser.add_argument("model", metavar="MODEL", help="a folder, a .safetensors file or a Hugging Face Hub name")
    parser.add_argument("--revision", help="the branch, tag or commit of a Hub model")
    add_layout(parser)


def add_layout(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--layout",
        choices=["auto", "modelopt", "comfy", "modelopt-swizzled", "modelopt-swapped"],
        help="the byte order of NVFP4 in a checkpoint that does not say",
    )


def add_h3(parser: argparse.ArgumentParser, *, streams: bool = True) -> argparse._ArgumentGroup:
    """The flags of every command that runs the H3 denoiser."""
    group = parser.add_argument_group("MiniMax-H3")
    group.add_argument(
        "--qkv-order",
        choices=["banded", "interleaved"],
        help="the order of qkv_proj's rows; default: from the file's evidence",
    )
    if streams:
        group.add_argument(
            "--max-memory",
            metavar="SIZE",
            help="the most memory to use, such as 8G; weights that do not fit are streamed",
        )
    group.add_argument(
        "--attention", metavar="{exact,int8,int8-fp8}", help="the 8-bit modes are faster and less exact; default: exact"
    )
    return group


def add_sparse(group: argparse._ArgumentGroup) -> None:
    about = "block-sparse attention; auto, the default, is vsa for FastH3 and otherwise none"
    group.add_argument("--sparse", choices=["auto", "none", "sol", "vsa"], help=about)


def add_deepseek(parser: argparse.ArgumentParser, *, streams: bool = True) -> argparse._ArgumentGroup:
    """The flags of every command that runs a DeepSeek-V4 layer."""
    group = parser.add_argument_group("DeepSeek-V4")
    if streams:
        group.add_argument(
            "--max-memory",
            metavar="SIZE",
            help="the most memory for weights, such as 60G; experts that do not fit are streamed",
        )
    group.add_argument("--fp8-cache", action="store_true", help="keep cache rows in FP8, at about half the memory")
    return group


def add_threads(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--threads", type=integer(0, 1024), default=0, metavar="N", help="CPU threads; default: every core"
    )


def add_compute(parser: argparse.ArgumentParser) -> None:
    """The flags of every command that runs a model."""
    group = parser.add_argument_group("how to run (defaults depend on the model and the device; each run prints them)")
    group.add_argument(
        "--device", metavar="{auto,cpu,cuda[:N],hip[:N]}", help="auto takes the first usable GPU, or else the CPU"
    )
    group.add_argument("--dtype", choices=["f32", "bf16"], help="the type of activations and caches")
    group.add_argument(
        "--precision",
        choices=["w4a16", "w4a8", "w4a4"],
        help="FP4 layers leave their input as it is, or round it to 8 or 4 bits",
    )
    group.add_argument(
        "--recipe",
        choices=["int8-block", "int8-hadamard", "e4m3-token"],
        help="how w4a8 rounds; implies --precision w4a8",
    )
    group.add_argument(
        "--kernels",
        choices=["best", "portable", "generic", "reference"],
        help="from those tuned for this machine down to plain loops on the CPU; default: best",
    )
    add_threads(group)


def lora(text: str) -> tuple[str, float]:
    """An argparse type for FILE[:STRENGTH]."""
    path, _, strength = text.rpartition(":")
    if not path or Path(text).exists():
        return text, 1.0
    try:
        return path, float(strength)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text} is no file, and {strength!r} is no strength") from None


def model_path(args: argparse.Namespace) -> Path:
    """The local path of `add_model`'s MODEL, fetched if it is a Hub name."""
    return _hub.resolve(args.model, args.revision)


def choices(args: argparse.Namespace) -> _core.LoadOptions:
    """What `add_compute`'s flags asked for, with `--layout` and each family's flags where the command has them."""
    return _core.LoadOptions(
        device=args.device,
        dtype=args.dtype,
        precision=args.precision,
        recipe=args.recipe,
        kernels=args.kernels,
        attention=getattr(args, "attention", None),
        layout=getattr(args, "layout", None),
        threads=args.threads,
        qkv_order=getattr(args, "qkv_order", None),
        max_memory=getattr(args, "max_memory", None),
        fp8_cache=getattr(args, "fp8_cache", False),
    )


def add_parts(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("parts, in place of MODEL's (each a file, a folder or a Hub name)")
    for part in parts.PARTS:
        group.add_argument(
            "--" + part.replace("_", "-"),
            metavar="PATH",
            help=f"the {part.replace('_', ' ').replace('vae', 'VAE')} to use",
        )


def find_parts(args: argparse.Namespace, needed: Sequence[str], *, with_pictures: bool) -> parts.Found:
    """`parts.find` for a command's MODEL and `add_parts`. It prints what it found."""
    named = {part: getattr(args, part) for part in parts.PARTS if getattr(args, part) is not None}
    found = parts.find(args.model, args.revision, named, choices(args), needed, with_pictures=with_pictures)
    for line in [*(f"{part}: {path}" for part, path in found.paths.items()), *found.notes]:
        console.note(line)
    if found.is_for_references:
        console.note("warning: by its name this denoiser is for references; the FL2VA one is for prompts and keyframes")
    return found


def denoiser_in(args: argparse.Namespace) -> str | None:
    """The denoiser that `video` would take, if MODEL is a pipeline's folder on this machine."""
    folder = str(Path(args.model).expanduser())
    if not args.model or not _core.is_pipeline_folder(folder):
        return None
    denoiser = parts.find(folder, args.revision, {}, choices(args), ["denoiser"]).paths["denoiser"]
    console.note(f"denoiser: {denoiser}")
    return denoiser


def take_rank(args: argparse.Namespace) -> tuple[int, int]:
    """Under torchrun, also gives this process its own card and its share of the cores."""
    usual = {"RANK": 0, "WORLD_SIZE": 1, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
    words = {name: os.environ.get(name) or str(value) for name, value in usual.items()}
    if "WORLD_SIZE" not in os.environ:
        return 0, 1
    if not all(word.isdecimal() for word in words.values()) or int(words["RANK"]) >= int(words["WORLD_SIZE"]):
        raise Error(f"the environment names no rank: {', '.join(f'{name}={word}' for name, word in words.items())}")
    rank, world_size, local_rank, local_size = map(int, words.values())
    kind = _core.gpu_kind()
    if args.device in (None, "auto", kind) and args.kernels != "reference" and (cards := _core.gpu_count()) > 1:
        args.device = f"{kind}:{local_rank % cards}"
    if args.threads == 0 and local_size > 1:
        args.threads = max(1, _core.available_cores() // local_size)
    return rank, world_size


def language_model(path: Path, how: _core.LoadOptions, loras: Sequence[tuple[str, float]] = ()) -> LanguageModel:
    """Loads a language model behind a progress bar."""
    with console.progress("loading") as progress:
        return LanguageModel(path, how, progress, loras)
