"""Quantise a checkpoint, or change its dialect without requantising.

The output appears whole or not at all, with the tokenizer and the config, and replaces nothing. A calibration that is
stopped leaves OUTPUT.calibrating, from which the same command goes on.
"""

import argparse
import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from halfbyte import _core
from halfbyte._calls import folder_of
from halfbyte._cli import console, flags, signals, time_left
from halfbyte._cli.openers import encode_openers
from halfbyte._hub_tensors import some_tensors
from halfbyte._prompt_file import JSON_SUFFIXES, json_items
from halfbyte._text import Tokenizer, filled_lines, read_text

_ROTATION_TOKENS = 16384
# One more than half of the largest default, so that a text which is cut short is seen to be.
_MOST_GIVEN_TOKENS = 32769
_WIDE = ("bf16", "f16", "f32", "f64")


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
    flags.add_option(parser, "device", type=_device, help="that calibrates; plain rounding runs on the CPU")
    flags.add_option(parser, "threads")
    flags.add_option(parser, "qkv_order")
    group = parser.add_argument_group("calibration (default: each weight is rounded to nearest)")
    about = "round so as to keep the model's output, on text or clips that it makes itself; takes minutes"
    group.add_argument("--calibrate", action="store_true", help=about)
    about = "also on this text or .jsonl, or H3's embeddings; for paro-mxfp4 without --calibrate, only learn rotations"
    group.add_argument("--calibration", type=Path, metavar="FILE", help=about)
    about = (
        f"N tokens in all, at most half from FILE; default: 20480 to 65536 by width, {_ROTATION_TOKENS} for rotations"
    )
    flags.add_integer(group, "--max-tokens", "N", about)
    about = "leave out NVFP4's activation scales, so that other runtimes keep activations in 16 bits"
    group.add_argument("--no-input-scales", action="store_true", help=about)
    group = parser.add_argument_group("rotations for --to paro-mxfp4 (default: learned on the weights' own error)")
    group.add_argument("--rotations", metavar="MODEL", help="borrow those of a ParoQuant checkpoint, INT4 ones too")
    flags.add_integer(group, "--steps", "N", "learning steps for each layer; default: 200")


def _device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|(cuda|hip)(:\d+)?", text):
        raise argparse.ArgumentTypeError(f"unknown device {text!r}: expected auto, cpu, cuda, cuda:N, hip or hip:N")
    return text


def _calibrates(args: argparse.Namespace) -> bool:
    return bool(args.calibrate or (args.calibration and args.to != "paro-mxfp4"))


def _check_flags(args: argparse.Namespace) -> None:
    """Before anything is downloaded."""
    if args.to != "paro-mxfp4" and (args.rotations is not None or args.steps):
        raise _core.Error("--rotations and --steps are for --to paro-mxfp4")
    if args.rotations is not None and args.calibration and not args.calibrate:
        raise _core.Error("--rotations borrows what --calibration would learn; give one, or add --calibrate")
    if args.max_tokens and not (args.calibration or args.calibrate):
        raise _core.Error("--max-tokens limits the text of --calibration or --calibrate, which is not given")
    if args.no_input_scales and not _calibrates(args):
        raise _core.Error("--no-input-scales is for --calibrate, which alone computes them")


def _texts_of_message(message: Any) -> list[str]:
    match message:
        case {"content": str(text)}:
            return [text]
        case {"content": list(parts)}:
            return [part["text"] for part in parts if isinstance(part, dict) and isinstance(part.get("text"), str)]
    return []


def _text_of_record(record: Any, place: str) -> str:
    match record:
        case {"text": str(text)} | str(text):
            return text
        case {"text": None}:
            return ""
        case {"messages": list(messages)}:
            if texts := [text for message in messages for text in _texts_of_message(message)]:
                return "\n".join(texts)
    raise _core.Error(f'{place} has no "text", nor "messages" with "content"; rename the field, or give plain text')


def _read_calibration(path: Path | None) -> str:
    """The text, without the differences that an editor does not show; none for a file of embeddings."""
    if path is None or path.suffix == ".safetensors":
        return ""
    text = read_text(path)
    if path.suffix.lower() in JSON_SUFFIXES:
        text = "\n".join(_text_of_record(record, place) for place, record in json_items(text, path))
    composed = unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")
    if text := "\n".join(line.rstrip() for line in filled_lines(composed)):
        return text
    raise _core.Error(f"{path} holds no text")


def _tokens(args: argparse.Namespace, text: str, model: Path) -> dict[str, Any]:
    """The user's text, and the openers of the model's own. Without a tokenizer that starts from random tokens alone."""
    if text and not _core.Checkpoint(str(model), flags.load_options(args)).is_language_model():
        raise _core.Error(f"{args.model} is a video model, so --calibration takes text embeddings, as .safetensors")
    if not text and not (args.calibrate and (folder_of(model) / "tokenizer.json").is_file()):
        return {}
    tokenizer = Tokenizer(folder_of(model))
    most = args.max_tokens or (_MOST_GIVEN_TOKENS if _calibrates(args) else _ROTATION_TOKENS)
    ids = tokenizer.encode(text, most=most) if text else []
    if text and not ids:
        raise _core.Error(f"{args.calibration} holds no token of this model")
    openers = encode_openers(tokenizer) if _calibrates(args) else []
    return {"calibration": ids, "opening_id": tokenizer.opening_id(), "openers": openers}


def _holds_anything(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists()


@contextmanager
def _telling_of_a_whole_output(output: Path) -> Iterator[None]:
    """Calibration scores its output once that is in place, so a late stop loses nothing else."""
    was_taken = _holds_anything(output)
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        if not was_taken and _holds_anything(output):
            console.note(f"note: {output} is complete; only its score is missing")
        raise


def run(args: argparse.Namespace) -> int:
    _check_flags(args)
    text = _read_calibration(args.calibration)
    if args.device not in (None, "auto", "cpu") and not (args.calibration or args.calibrate):
        console.note(f"note: convert runs on the CPU, not on {args.device}; its output serves every device")
    lender = nullcontext() if args.rotations is None else some_tensors(args.rotations, _core.is_rotation_tensor)
    watch = _telling_of_a_whole_output(Path(args.output)) if _calibrates(args) else nullcontext()
    with signals.unwinding_on_sigterm(), lender as rotations, watch:
        report = _convert(args, text, rotations)
    for line in report["notes"]:
        console.note(f"note: {line}")
    if "calibration" in report:
        console.note_run(report["calibration"]["run"])
    elif any(layer["from"] in _WIDE and layer["format"] not in _WIDE for layer in report["layers"]):
        console.note("note: weights were rounded to nearest; --calibrate takes minutes, and loses far less quality")
    console.print_report(report, args.json, _print)
    return 0


def _convert(args: argparse.Namespace, text: str, rotations: Path | None) -> Any:
    path = flags.model_path(args)
    settings = flags.given(args, "to", "dialect", "quantize_head", "quantize_embedding", "steps")
    settings |= {"rotations": rotations and str(rotations), **_tokens(args, text, path)}
    settings |= {"calibrate": _calibrates(args), "input_scales": not args.no_input_scales}
    settings |= {
        "tokens": args.max_tokens or 0,
        "prompt": str(args.calibration) if args.calibration and not text else "",
    }
    with time_left.progress("calibrating") if settings["calibrate"] else console.progress("converting") as progress:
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
    if "calibration" in report:
        _print_calibration(report["calibration"])


def _print_calibration(calibration: Mapping[str, Any]) -> None:
    resumed = f", going on from block {calibration['resumed_blocks']}" if calibration["resumed_blocks"] else ""
    print(f"calibrated on {calibration['tokens']} tokens{resumed}")
    for key, words in (("kl", "KL on text"), ("velocity_error", "velocity error on a clip")):
        if key in calibration:
            ours, plain = (console.figure(calibration[name], ".4f") for name in (key, f"plain_{key}"))
            print(f"{words} that it did not calibrate on: {ours}, against {plain} for plain rounding")
