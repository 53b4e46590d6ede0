"""Flags that several commands share."""

import argparse
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from halfbyte import _core, _hub
from halfbyte._cli import console
from halfbyte._core import Error
from halfbyte._language import LanguageModel
from halfbyte._text import decode_text
from halfbyte._video import parts, spellings

Container = argparse._ActionsContainer  # a parser, or a group of its flags
OPTIONS = _core.option_table()


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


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


def assignment(text: str) -> tuple[str, Any]:
    """NAME=VALUE, where a VALUE that is not JSON is a string. Python's True and False count as JSON."""
    name, equals, value = text.partition("=")
    if not (name.isidentifier() and equals):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text}")
    try:
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return name, value


def add_integer(
    parser: Container,
    flag: str,
    metavar: str,
    about: str,
    default: int | None = None,
    *,
    least: int = 1,
    most: int = 2**31 - 1,
) -> None:
    about += "" if default is None else f"; default: {default}"
    parser.add_argument(flag, type=integer(least, most), default=default, metavar=metavar, help=about)


def add_seed(parser: Container, about: str) -> None:
    add_integer(parser, "--seed", "S", about, 0, least=0, most=2**63 - 1)


def add_repeated(parser: Container, flag: str, metavar: str, about: str, **how: Any) -> None:
    parser.add_argument(flag, action="append", default=[], metavar=metavar, help=about, **how)


def add_option(parser: Container, name: str, **changes: Any) -> None:
    """The flag of one row of the table in src/runtime/options.cpp."""
    row = OPTIONS[name]
    how = {"choices": row["names"] or None, "metavar": row["metavar"] or None}
    if isinstance(row["default"], bool):
        how = {"action": "store_true"}
    elif isinstance(row["default"], int):
        how |= {"type": integer(0, row["most"]), "default": row["default"]}
    parser.add_argument(flag_of(name), **{"help": row["help"], **how, **changes})


def add_options(parser: argparse.ArgumentParser, *scopes: str) -> None:
    """The flags of a command that computes: the table's rows of the scope "compute" and of `scopes`."""
    group = parser.add_argument_group("how to run (defaults depend on the model and the device; each run prints them)")
    for name in options_in("compute", *scopes):
        add_option(group, name)


def add_model(parser: argparse.ArgumentParser) -> None:
    """MODEL, `--revision` and the options for reading a checkpoint."""
    parser.add_argument("model", metavar="MODEL", help="a folder, a .safetensors file or a Hugging Face Hub name")
    parser.add_argument("--revision", help="the branch, tag or commit of a Hub model")
    for name in options_in("checkpoint"):
        add_option(parser, name)


def options_in(*scopes: str) -> list[str]:
    return [name for name, row in OPTIONS.items() if row["scope"] in scopes]


def given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """These flags' values, as keywords of the same names."""
    return {name: getattr(args, name) for name in names}


def load_options(args: argparse.Namespace) -> _core.LoadOptions:
    """What the table's flags ask for. Those that the command lacks are left open."""
    return _core.LoadOptions(**{name: getattr(args, name, None) for name in OPTIONS})


def add_sparse(group: Container) -> None:
    about = "block-sparse attention; auto, the default, is vsa for FastH3 and otherwise none"
    group.add_argument("--sparse", choices=_core.SPARSE_METHODS, help=about)


def spelled(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """An argparse type from a function that raises `Error`."""

    def value(word: str) -> Any:
        try:
            return parse(word)
        except Error as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return value


lora = spelled(spellings.lora)


def add_language_loras(parser: Container) -> None:
    about = "a LoRA file, or a folder that PEFT saved; may be repeated"
    add_repeated(parser, "--lora", "FILE[:STRENGTH]", about, type=lora)


def add_drafts(parser: Container) -> None:
    about = "guessed tokens that a step verifies; 0 for none; default: as many as pay"
    add_integer(parser, "--drafts", "N", about, least=0, most=_core.MOST_DRAFTS)


def add_template_variables(parser: Container) -> None:
    about = "for the chat template, such as enable_thinking=false"
    add_repeated(parser, "--template-variable", "NAME=VALUE", about, type=assignment)


def add_generation_config(parser: Container) -> None:
    about = "replaces a key of generation_config.json, such as typical_p=0.9; null gives the default"
    add_repeated(parser, "--generation-config", "NAME=VALUE", about, type=assignment)


def template_variables(args: argparse.Namespace, model: LanguageModel, *, raw: bool = False) -> dict[str, Any]:
    """Those of `add_template_variables`, with a warning for each that has no effect."""
    for name, _ in args.template_variable:
        if raw or not model._tokenizer.has_chat_template:
            console.note(f"warning: --template-variable {name} is unused, as no chat template is applied")
        elif name not in model._tokenizer.template_variables:
            console.note(f"warning: --template-variable {name} is unused: the chat template does not read it")
    return dict(args.template_variable)


def model_path(args: argparse.Namespace) -> Path:
    """The local path of `add_model`'s MODEL, fetched if it is a Hub name."""
    return _hub.resolve(args.model, args.revision)


def add_parts(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "parts, in place of MODEL's (a file, a folder, a name in ComfyUI's or on the Hub)"
    )
    for part in parts.PARTS:
        group.add_argument(flag_of(part), metavar="PATH", help=f"the {part.replace('_', ' ').replace('vae', 'VAE')}")


def find_parts(
    args: argparse.Namespace, needed: Sequence[str], *, with_pictures: bool, for_references: bool = False
) -> parts.Found:
    """`parts.find` for a command's MODEL and `add_parts`. It prints what it found."""
    named = {part: getattr(args, part) for part in parts.PARTS if getattr(args, part) is not None}
    found = parts.find(
        args.model,
        args.revision,
        named,
        load_options(args),
        needed,
        with_pictures=with_pictures,
        for_references=for_references,
    )
    for line in [*(f"{part}: {path}" for part, path in found.paths.items()), *found.notes]:
        console.note(line)
    return found


def denoiser_in(args: argparse.Namespace) -> str | None:
    """The denoiser that `video` would take, if MODEL is a pipeline's folder on this machine."""
    folder = str(Path(args.model).expanduser())
    if not args.model or not _core.is_pipeline_folder(folder):
        return None
    denoiser = parts.find(folder, args.revision, {}, load_options(args), ["denoiser"]).paths["denoiser"]
    console.note(f"denoiser: {denoiser}")
    return denoiser


def take_rank(args: argparse.Namespace) -> tuple[int, int]:
    """Under torchrun, also gives this process its own GPU and its share of the cores."""
    usual = {"RANK": 0, "WORLD_SIZE": 1, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
    words = {name: os.environ.get(name) or str(value) for name, value in usual.items()}
    if "WORLD_SIZE" not in os.environ:
        return 0, 1
    if not all(word.isdecimal() for word in words.values()) or int(words["RANK"]) >= int(words["WORLD_SIZE"]):
        raise Error(f"the environment names no rank: {', '.join(f'{name}={word}' for name, word in words.items())}")
    rank, world_size, local_rank, local_size = map(int, words.values())
    kind = _core.gpu_kind()
    if args.device in (None, "auto", kind) and args.kernels != "reference" and (gpus := _core.gpu_count()) > 1:
        args.device = f"{kind}:{local_rank % gpus}"
    if args.threads == 0 and local_size > 1:
        args.threads = max(1, _core.available_cores() // local_size)
    return rank, world_size


def language_model(path: Path, how: _core.LoadOptions, loras: Sequence[tuple[str, float]] = ()) -> LanguageModel:
    """Loads a language model behind a progress bar."""
    with console.progress("loading") as progress:
        return LanguageModel(_core.Checkpoint(str(path), how), how, progress, loras)
