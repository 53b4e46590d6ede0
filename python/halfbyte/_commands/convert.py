"""Quantise a checkpoint, or change its dialect without requantising.

The output appears whole or not at all, with the tokenizer and the config, and replaces nothing.
"""

import argparse
import re
from collections.abc import Mapping
from typing import Any

from halfbyte import _console, _core, _flags, _signals


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _flags.add_model(parser)
    parser.add_argument(
        "-o", "--output", required=True, metavar="DIR", help="a new folder; for comfy or bf16, also a .safetensors file"
    )
    parser.add_argument(
        "--to",
        choices=["nvfp4", "mxfp4", "bf16"],
        help="default: nvfp4 for a dense model; a quantised one keeps its formats",
    )
    parser.add_argument(
        "--dialect",
        choices=["modelopt", "compressed-tensors", "comfy", "quark"],
        help="default: the model's own; else compressed-tensors, or comfy for a model without a config",
    )
    parser.add_argument("--quantize-head", action="store_true", help="also lm_head; a tied one gets its own matrix")
    parser.add_argument(
        "--quantize-embedding",
        action="store_true",
        help="also the token embedding, and a head tied to it; other runtimes may not read that",
    )
    parser.add_argument("--device", type=_device, metavar="{auto,cpu,cuda[:N]}", help="it always quantises on the CPU")
    _flags.add_threads(parser)


def _device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", text):
        raise argparse.ArgumentTypeError(f"unknown device {text!r}: expected auto, cpu, cuda or cuda:N")
    return text


def run(args: argparse.Namespace) -> int:
    if args.device not in (None, "auto", "cpu"):
        _console.note(f"note: convert runs on the CPU, not on {args.device}; its output serves every device")
    path = str(_flags.model_path(args))
    with _signals.unwinding_on_sigterm(), _console.progress("converting") as progress:
        report = _core.convert(
            path,
            args.output,
            layout=args.layout,
            to=args.to,
            dialect=args.dialect,
            quantize_head=args.quantize_head,
            quantize_embedding=args.quantize_embedding,
            threads=args.threads,
            progress=progress,
        )
    for line in report["notes"]:
        _console.note(f"note: {line}")
    if args.json:
        _console.print_json(report)
    else:
        _print(report)
    return 0


def _in_block_order(layer: Mapping[str, Any]) -> list[str]:
    return [word.zfill(9) if word.isdigit() else word for word in layer["name"].split(".")]


def _print(report: Mapping[str, Any]) -> None:
    rows = [
        (layer["name"], f"{layer['rows']} x {layer['cols']}", layer["from"], layer["format"], f"{layer['error']:.4f}")
        for layer in sorted(report["layers"], key=_in_block_order)
    ]
    if rows:
        _console.print_table(["layer", "shape", "from", "to", "error"], rows, numeric=["error"])
    before, after = (_core.format_bytes(report[key]) for key in ("source_bytes", "bytes"))
    print(f"{report['path']}: {report['dialect']}, {after} from {before}, relative error {report['error']:.4f}")
