"""The tokens that `check` runs through a DeepSeek-V4 layer."""

import argparse
import re
from pathlib import Path
from typing import Any

from halfbyte import _hub
from halfbyte._calls import folder_of
from halfbyte._cli import flags
from halfbyte._core import Error
from halfbyte._text import Tokenizer


def _ids(text: str) -> list[int]:
    words = re.findall(r"[^\s,\[\]]+", text)
    if not words or not all(re.fullmatch(r"[0-9]{1,9}", word) for word in words):
        raise argparse.ArgumentTypeError(f"expected token ids such as 0,671,6102, not {text!r}")
    return [int(word) for word in words]


def add_flags(group: argparse._ArgumentGroup) -> None:
    source = group.add_mutually_exclusive_group()
    about = "the tokens to run; default: as many random ones as --rows"
    source.add_argument("--token-ids", type=_ids, nargs="+", metavar="A,B", help=about)
    source.add_argument("--prompt", type=flags.text, metavar="TEXT", help="tokenised as it is, with no chat template")


def has_tokens(args: argparse.Namespace) -> bool:
    return args.token_ids is not None or args.prompt is not None


def needed_layers(args: argparse.Namespace) -> _hub.Layers:
    """What to fetch: tokens need the embedding and the head too."""
    return {*args.layers, _hub.OUTSIDE} if args.layers and has_tokens(args) else args.layers


def read(args: argparse.Namespace, model: Path) -> list[int]:
    """Empty if the flags give none."""
    if has_tokens(args) and args.rows:
        raise Error("--rows asks for random tokens, so it does not go with --token-ids or --prompt")
    if args.prompt is None:
        return [token for ids in args.token_ids or [] for token in ids]
    if not (ids := Tokenizer(folder_of(model)).encode(args.prompt)):
        raise Error("the prompt has no tokens")
    return ids


def spell_top_tokens(report: dict[str, Any], model: Path) -> None:
    """Gives each top token its "text", if the model has a tokenizer."""
    lists = [trial.get(key, []) for trial in report.get("trials", []) for key in ("top_tokens", "reference_top_tokens")]
    if any(lists) and (folder_of(model) / "tokenizer.json").exists():
        tokenizer = Tokenizer(folder_of(model))
        for token in (token for tokens in lists for token in tokens):
            token["text"] = tokenizer.decode([token["id"]])
