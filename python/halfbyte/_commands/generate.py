"""Write text with a language model; without --prompt, chat with it.

In a chat, Ctrl-C drops the answer under way and Ctrl-D leaves. Input that is piped in is one turn a line.
"""

import argparse
import contextlib
import json
import sys
from collections.abc import Iterator
from typing import Any

from halfbyte import _console, _flags
from halfbyte._core import Error
from halfbyte._language import GenerateOptions, LanguageModel, Report

_ENDINGS = {"length": "; cut off by --max-tokens", "context": "; cut off at the model's longest sequence"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _flags.add_model(parser)
    parser.add_argument("--prompt", metavar="TEXT", help="the user's message")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--system", metavar="TEXT", help="the system message")
    form.add_argument("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    parser.add_argument(
        "--template-variable",
        type=_assignment,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="for the chat template, such as enable_thinking=false",
    )
    parser.add_argument("--max-tokens", type=_flags.integer(0), metavar="N", help="default: until the model stops")
    group = parser.add_argument_group("sampling (defaults come from the model's generation_config.json)")
    group.add_argument("--temperature", type=float, metavar="T", help="0 always takes the likeliest token")
    group.add_argument("--top-k", type=_flags.integer(0), metavar="K", help="draw from the K likeliest; 0 for all")
    group.add_argument("--top-p", type=float, metavar="P", help="draw from the likeliest that together reach P")
    group.add_argument("--seed", type=_flags.integer(0, 2**63 - 1), default=0, help="default: %(default)s")
    _flags.add_compute(parser)


def run(args: argparse.Namespace) -> int:
    if args.prompt is None and (args.json or args.raw):
        raise Error(f"{'--json' if args.json else '--raw'} needs --prompt")
    model = _flags.language_model(_flags.model_path(args), _flags.choices(args))
    options = GenerateOptions(
        max_tokens=args.max_tokens,
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        seed=args.seed,
        template_variables=dict(args.template_variable),
        on_text=None if args.json else _show,
    )
    if args.prompt is None:
        _chat(model, args.system, options)
        return 0
    if args.system is None:
        report = model.generate(args.prompt, raw=args.raw, **options)
    else:
        report = model.chat(args.system).send(args.prompt, **options)
    if args.json:
        _console.print_json(report)
    else:
        _show("\n")
    _note_speed(report)
    _console.note_run(report["run"])
    return 0


def _chat(model: LanguageModel, system: str | None, options: GenerateOptions) -> None:
    chat = model.chat(system)
    is_first = True
    for line in _turns():
        try:
            report = chat.send(line, **options)
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            _console.note("\n(interrupted; this turn is forgotten)")
            continue
        _show("\n")
        _note_speed(report)
        if is_first:
            _console.note_run(report["run"])
        is_first = False


def _turns() -> Iterator[str]:
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives input() line editing and history)
        _console.note("Ctrl-C stops an answer; Ctrl-D leaves.")
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        except UnicodeDecodeError:
            raise Error(f"the input is not {sys.stdin.encoding} text") from None
        if line.strip():
            yield line.removesuffix("\r")


def _show(piece: str) -> None:
    sys.stdout.write(piece)
    sys.stdout.flush()


def _note_speed(report: Report) -> None:
    prompt = f"{report['prompt_tokens'] - report['reused_tokens']} prompt tokens"
    answer = f"{len(report['token_ids'])} new tokens"
    if report["prefill_tokens_per_second"]:
        prompt += f" at {report['prefill_tokens_per_second']:.1f} tokens/s"
    if report["decode_tokens_per_second"]:
        answer += f" at {report['decode_tokens_per_second']:.1f} tokens/s"
    _console.note(f"{prompt}, {answer}{_ENDINGS.get(report['finish_reason'], '')}")


def _assignment(text: str) -> tuple[str, Any]:
    """NAME=VALUE, where a VALUE that is not JSON is a string. Python's True and False count as JSON."""
    name, equals, value = text.partition("=")
    if not (name.isidentifier() and equals):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text}")
    try:
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return name, value
