"""Write text with a language model; without --prompt, chat with it.

Several prompts decode together as a batch.
In a chat, Ctrl-C drops the answer under way and Ctrl-D leaves. Input that is piped in is one turn a line.
"""

import argparse
import contextlib
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from halfbyte import _console, _flags
from halfbyte._calls import Report
from halfbyte._core import Error
from halfbyte._language import BatchOptions, LanguageModel, Prompt
from halfbyte._text import decode_text, filled_lines, read_text

_ENDINGS = {"length": "; cut off by --max-tokens", "context": "; cut off at the model's longest sequence"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _flags.add_model(parser)
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--prompt", type=_flags.text, action="append", metavar="TEXT", help="the user's message; repeat it for a batch"
    )
    source.add_argument("--prompts", type=Path, metavar="FILE", help="a batch of prompts, one a line")
    parser.add_argument(
        "--batch",
        type=_flags.integer(1),
        default=16,
        metavar="B",
        help="the most prompts that decode together; default: %(default)s",
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--system", type=_flags.text, metavar="TEXT", help="the system message")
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
    parser.add_argument(
        "--lora",
        type=_flags.lora,
        action="append",
        default=[],
        metavar="FILE[:STRENGTH]",
        help="a LoRA file, or a folder that PEFT saved; may be repeated",
    )
    group = parser.add_argument_group("sampling (defaults come from the model's generation_config.json)")
    group.add_argument("--temperature", type=float, metavar="T", help="0 always takes the likeliest token")
    group.add_argument("--top-k", type=_flags.integer(0), metavar="K", help="draw from the K likeliest; 0 for all")
    group.add_argument("--top-p", type=float, metavar="P", help="draw from the likeliest that together reach P")
    group.add_argument("--repetition-penalty", type=float, metavar="X", help="on tokens seen so far; 1 for none")
    group.add_argument("--seed", type=_flags.integer(0, 2**63 - 1), default=0, help="default: %(default)s")
    _flags.add_deepseek(parser)
    _flags.add_compute(parser)


def run(args: argparse.Namespace) -> int:
    prompts = args.prompt if args.prompts is None else _read_prompts(args.prompts)
    if prompts is None and (args.json or args.raw):
        raise Error(f"{'--json' if args.json else '--raw'} needs --prompt")
    model = _flags.language_model(_flags.model_path(args), _flags.choices(args), args.lora)
    options = BatchOptions(
        max_tokens=args.max_tokens,
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        repetition_penalty=args.repetition_penalty,
        seed=args.seed,
        template_variables=dict(args.template_variable),
    )
    if prompts is None:
        _chat(model, args.system, options)
        return 0
    if args.system is not None:
        opening = model.chat(system=args.system).messages
        prompts = [[*opening, {"role": "user", "content": prompt}] for prompt in prompts]
    if len(prompts) == 1 and args.prompts is None:
        report = _answer_one(model, prompts[0], args, options)
    else:
        report = _answer_batch(model, prompts, args, options)
    _console.note_run(report["run"])
    return 0


def _read_prompts(path: Path) -> list[str]:
    prompts = filled_lines(read_text(path))
    if not prompts:
        raise Error(f"{path} holds no prompt")
    return prompts


def _answer_one(model: LanguageModel, prompt: Prompt, args: argparse.Namespace, options: BatchOptions) -> Report:
    report = model.generate(prompt, raw=args.raw, on_text=None if args.json else _show, **options)
    if args.json:
        _console.print_json(report)
    else:
        _show("\n")
    _note_speed(report)
    return report


def _answer_batch(
    model: LanguageModel, prompts: Sequence[Prompt], args: argparse.Namespace, options: BatchOptions
) -> Report:
    with _console.progress("answering") as progress:
        options["progress"] = progress
        report = model.generate_batch(prompts, raw=args.raw, batch=args.batch, **options)
    if args.json:
        _console.print_json(report)
        return report
    for number, generation in enumerate(report["generations"], 1):
        _show(f"[{number}] {generation['text']}\n")
        _note_speed(generation)
    return report


def _chat(model: LanguageModel, system: str | None, options: BatchOptions) -> None:
    chat = model.chat(system=system)
    is_first = True
    for line in _turns():
        try:
            report = chat.send(line, on_text=_show, **options)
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
    if not sys.stdin.isatty():
        for number, data in enumerate(sys.stdin.buffer, 1):
            yield from filled_lines(decode_text(data, f"line {number} of the input"))
        return
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (gives input() line editing and history)
    _console.note("Ctrl-C stops an answer; Ctrl-D leaves.")
    while True:
        try:
            line = input("> ")
        except EOFError:
            return
        except UnicodeDecodeError:
            raise Error(f"the input is not {sys.stdin.encoding} text") from None
        if line.strip():
            yield line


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
