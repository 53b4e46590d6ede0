"""Compare the fast kernels with float32, stage by stage, on this checkpoint and this machine.

Only the layers asked for are read or fetched, so a folder may lack the other shards. Exits with 1 on a divergence.
With --modules, it tests single merged layers instead, at each number of rows.
"""

import argparse
import re

from halfbyte import _core, _hub
from halfbyte._cli import check_tokens, console, flags, html, module_check, verdict

# Sol keeps the first block and each block's neighbours, so it skips nothing among three.
_ROWS_FOR_SOL = 352


def _layer_range(text: str) -> range:
    found = re.fullmatch(r"(\d{1,6})(?:-(\d{1,6}))?", text)
    layers = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
    if not layers:
        raise argparse.ArgumentTypeError(f"expected a layer, or a first and a last such as 0-3, not {text}")
    return layers


def _row_counts(text: str) -> list[int]:
    try:
        return [flags.integer(1, 2**20)(count) for count in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected whole numbers such as 1,5,64, not {text}") from None


def _names(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if not all(names):
        raise argparse.ArgumentTypeError(f"expected names such as qkv_proj,mlp.down_proj, not {text!r}")
    return names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument("--layers", type=_layer_range, metavar="A[-B]", help="default: all that MODEL holds")
    about = "rows of random input; default: 160, 352 for Sol, or with --modules 1,5,8,40,64,200,600,2048"
    parser.add_argument("--rows", type=_row_counts, metavar="N[,N...]", help=about)
    group = parser.add_argument_group("single layers")
    about = "stored or merged names; those that read one input are merged"
    group.add_argument("--modules", type=_names, metavar="A,B", help=about)
    flags.add_integer(group, "--tp", "N", "take a share among N tensor-parallel ranks", most=1024)
    flags.add_integer(group, "--rank", "R", "the rank whose share to take; default: 0", least=0, most=1023)
    html.add_flag(parser)
    flags.add_sparse(parser)
    about = "run H3's blocks with this LoRA, its FastH3 gates and its PDD heads; may be repeated"
    flags.add_repeated(parser, "--lora", "FILE[:STRENGTH]", about, type=flags.lora)
    check_tokens.add_flags(parser.add_argument_group("tokens, for DeepSeek-V4"))
    flags.add_options(parser, "video", "language")


def run(args: argparse.Namespace) -> int:
    args.model = flags.denoiser_in(args) or args.model
    if args.modules:
        if args.html:
            raise _core.Error("--html draws whole layers, so it does not go with --modules")
        if args.sparse:
            raise _core.Error("--modules tests no attention, so it does not go with --sparse")
        if args.lora:
            raise _core.Error("--modules tests stored layers, so it does not go with --lora")
        if check_tokens.has_tokens(args):
            raise _core.Error("--modules takes random rows, not tokens")
        return module_check.run(args)
    if args.tp or args.rank is not None or len(args.rows or []) > 1:
        raise _core.Error("--tp, --rank and a list of --rows are for --modules")
    html.check_target(args.html)
    first, last = (args.layers[0], args.layers[-1]) if args.layers else (None, None)
    model = _hub.resolve(args.model, args.revision, check_tokens.needed_layers(args))
    rows = args.rows[0] if args.rows else _ROWS_FOR_SOL if args.sparse == "sol" else None
    token_ids = check_tokens.read(args, model)
    with console.progress("checking") as progress:
        report = _core.check(
            str(model),
            flags.load_options(args),
            first,
            last,
            rows,
            token_ids,
            args.sparse or "auto",
            args.lora,
            progress,
        )
    check_tokens.spell_top_tokens(report, model)
    console.note_run(report["run"])
    return verdict.conclude(args, report)
