"""Quantise a checkpoint, or change its dialect without requantising.

The output appears whole or not at all, with the tokenizer and the config, and replaces nothing.
"""

import argparse
import re
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from halfbyte import _core
from halfbyte._calls import folder_of
from halfbyte._cli import console, flags, signals
from halfbyte._hub_tensors import some_tensors
from halfbyte._text import Tokenizer, filled_lines, read_text

_USUAL_CALIBRATION_TOKENS = 16384


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    about = "a new folder; for comfy or bf16, also a .safetensors file"
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help=about)
    about = "default: nvfp4 for a dense model; a quantised one keeps its formats"
    parser.add_argument("--to", choices=_core.TARGETS, help=about)
    about = "default: the model's own; else compressed-tensors, or comfy for a model without a config"
    parser.add_argument("--dialect", choices=_core.DIALECTS, help=about)
    parser.add_argument("--quantize-head", action="store_true", help="also lm_head; a tied one gets its own matrix")
    about = "also the token embedding, and a head tied to it; other runtimes may not read that"
    parser.add_argument("--quantize-embedding", action="store_true", help=about)
    flags.add_option(parser, "device", type=_device, help="for --calibration; it quantises on the CPU")
    flags.add_option(parser, "threads")
    flags.add_option(parser, "qkv_order")
    group = parser.add_argument_group("rotations for --to paro-mxfp4 (default: learned on the weights' own error)")
    source = group.add_mutually_exclusive_group()
    source.add_argument("--rotations", metavar="MODEL", help="borrow those of a ParoQuant checkpoint, INT4 ones too")
    source.add_argument("--calibration", type=Path, metavar="FILE", help="learn them on this UTF-8 text")
    about = f"use at most N tokens of that text; default: {_USUAL_CALIBRATION_TOKENS}"
    flags.add_integer(group, "--max-tokens", "N", about)
    flags.add_integer(group, "--steps", "N", "learning steps for each layer; default: 200")


def _device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|(cuda|hip)(:\d+)?", text):
        raise argparse.ArgumentTypeError(f"unknown device {text!r}: expected auto, cpu, cuda, cuda:N, hip or hip:N")
    return text


def _check_rotation_flags(args: argparse.Namespace) -> None:
    """Before anything is downloaded."""
    if args.to != "paro-mxfp4" and (args.rotations is not None or args.calibration or args.steps):
        raise _core.Error("--rotations, --calibration and --steps are for --to paro-mxfp4")
    if args.max_tokens and not args.calibration:
        raise _core.Error("--max-tokens limits the text of --calibration, which is not given")


def _calibration(args: argparse.Namespace, text: str, model: Path) -> tuple[list[int], int | None]:
    """The token ids, and the one that opens a window."""
    if not args.calibration:
        return [], None
    tokenizer = Tokenizer(folder_of(model))
    ids = tokenizer.encode(text, most=args.max_tokens or _USUAL_CALIBRATION_TOKENS)
    if not ids:
        raise _core.Error(f"{args.calibration} holds no token of this model")
    return ids, tokenizer.opening_id()


def run(args: argparse.Namespace) -> int:
    _check_rotation_flags(args)
    text = "\n".join(filled_lines(read_text(args.calibration))) if args.calibration else ""
    if args.calibration and not text:
        raise _core.Error(f"{args.calibration} holds no text")
    if args.device not in (None, "auto", "cpu") and not args.calibration:
        console.note(f"note: convert runs on the CPU, not on {args.device}; its output serves every device")
    lender = nullcontext() if args.rotations is None else some_tensors(args.rotations, _core.is_rotation_tensor)
    with signals.unwinding_on_sigterm(), lender as rotations:
        report = _convert(args, text, rotations)
    for line in report["notes"]:
        console.note(f"note: {line}")
    console.print_report(report, args.json, _print)
    return 0


def _convert(args: argparse.Namespace, text: str, rotations: Path | None) -> Any:
    path = flags.model_path(args)
    ids, opening_id = _calibration(args, text, path)
    settings = flags.given(args, "to", "dialect", "quantize_head", "quantize_embedding", "steps")
    settings |= {"rotations": rotations and str(rotations), "calibration": ids, "opening_id": opening_id}
    with console.progress("converting") as progress:
        return _core.convert(str(path), args.output, flags.load_options(args), **settings, progress=progress)


def _in_block_order(layer: Mapping[str, Any]) -> list[str]:
    return [word.zfill(9) if word.isdigit() else word for word in layer["name"].split(".")]


def _describe(layer: Mapping[str, Any]) -> list[str]:
    cells = [
        layer["name"],
        f"{layer['rows']} x {layer['cols']}",
        layer["from"],
        layer["format"],
        f"{layer['error']:.4f}",
    ]
    if "output_error" in layer:
        return [*cells, "learned: output error {before:.4f} to {after:.4f}".format_map(layer["output_error"])]
    return [*cells, layer["rotation"]] if "rotation" in layer else cells


def _print(report: Mapping[str, Any]) -> None:
    rows = [_describe(layer) for layer in sorted(report["layers"], key=_in_block_order)]
    if rows:
        headings = ["layer", "shape", "from", "to", "error", "rotation"]
        console.print_table(headings[: len(rows[0])], rows, numeric=["error"])
    before, after = (_core.format_bytes(report[key]) for key in ("source_bytes", "bytes"))
    print(f"{report['output']}: {report['dialect']}, {after} from {before}, relative error {report['error']:.4f}")
