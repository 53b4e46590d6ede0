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

from halfbyte import _core
from halfbyte._calls import Report
from halfbyte._cli import console, flags
from halfbyte._core import Error
from halfbyte._language import BatchOptions, LanguageModel, Prompt
from halfbyte._prompt_file import Entry, read_entries
from halfbyte._text import decode_text, filled_lines

_ENDINGS = {
    "length": "; cut off by --max-tokens or the generation config",
    "time": "; cut off by the generation config's max_time",
    "context": "; cut off at the model's longest sequence",
}
_NUMBERS: dict[str, type] = {
    **dict.fromkeys(("max_tokens", "top_k", "seed"), int),
    **dict.fromkeys(("temperature", "top_p", "min_p"), float),
    **dict.fromkeys(("repetition_penalty", "presence_penalty", "frequency_penalty"), float),
}
_KINDS: dict[str, type] = {"messages": list, "name": str, "system": str, **_NUMBERS}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    source = parser.add_mutually_exclusive_group()
    about = "the user's message; repeat it for a batch"
    source.add_argument("--prompt", type=flags.text, action="append", metavar="TEXT", help=about)
    source.add_argument("--prompts", type=Path, metavar="FILE", help="a batch of prompts: text, .jsonl or .json")
    flags.add_integer(parser, "--batch", "B", "the most prompts that decode together", 16)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--system", type=flags.text, metavar="TEXT", help="the system message")
    form.add_argument("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    about = "for the chat template, such as enable_thinking=false"
    flags.add_repeated(parser, "--template-variable", "NAME=VALUE", about, type=_assignment)
    flags.add_integer(parser, "--max-tokens", "N", "default: the model's limit, if it has one", least=0)
    about = "guessed tokens that a step verifies; 0 for none; default: as many as pay"
    flags.add_integer(parser, "--drafts", "N", about, least=0, most=_core.MOST_DRAFTS)
    about = "report each token's log-probability, and the N likeliest tokens'"
    flags.add_integer(parser, "--logprobs", "N", about, least=0, most=_core.MOST_TOP_TOKENS)
    about = "a LoRA file, or a folder that PEFT saved; may be repeated"
    flags.add_repeated(parser, "--lora", "FILE[:STRENGTH]", about, type=flags.lora)
    group = parser.add_argument_group("sampling (defaults come from the model's generation_config.json)")
    group.add_argument("--temperature", type=float, metavar="T", help="0 is greedy decoding")
    flags.add_integer(group, "--top-k", "K", "draw from the K most probable tokens; 0 for all", least=0)
    group.add_argument("--top-p", type=float, metavar="P", help="nucleus sampling: the fewest that reach P")
    group.add_argument("--min-p", type=float, metavar="P", help="drop tokens below this share of the likeliest")
    group.add_argument("--repetition-penalty", type=float, metavar="X", help="on tokens seen so far; 1 for none")
    group.add_argument("--presence-penalty", type=float, metavar="X", help="on tokens in the answer so far; -2 to 2")
    group.add_argument("--frequency-penalty", type=float, metavar="X", help="the same, for each time; -2 to 2")
    flags.add_seed(group, "of the draws")
    about = "replaces any key of that file, such as typical_p=0.9; null gives the default"
    flags.add_repeated(group, "--generation-config", "NAME=VALUE", about, type=_assignment)
    flags.add_options(parser, "language", "memory")


def run(args: argparse.Namespace) -> int:
    entries = [Entry("--prompt", prompt) for prompt in args.prompt or ()]
    if args.prompts is not None:
        entries = read_entries(args.prompts, _KINDS, strip=not args.raw)
    if not entries and (args.json or args.raw):
        raise Error(f"{'--json' if args.json else '--raw'} needs --prompt")
    model = flags.language_model(flags.model_path(args), flags.load_options(args), args.lora)
    options: Any = flags.given(args, *_NUMBERS, "drafts", "logprobs")
    options |= {"generation_config": dict(args.generation_config), "template_variables": dict(args.template_variable)}
    if not entries:
        _chat(model, args.system, options)
        return 0
    if len(entries) == 1 and args.prompts is None:
        report = _answer_one(model, _prompt(entries[0], args), args, options)
    else:
        report = _answer_batch(model, entries, args, options)
    console.note_run(report["run"])
    return 0


def _prompt(entry: Entry, args: argparse.Namespace) -> Prompt:
    system, messages = entry.options.get("system", args.system), entry.options.get("messages")
    if system is None and messages is None:
        return entry.prompt
    if args.raw:
        raise Error(f"{entry.where}: a system message and messages need the chat template, which --raw leaves out")
    if messages is None:
        messages = [{"role": "user", "content": entry.prompt}]
    if not messages or not all(isinstance(message, dict) and "role" in message for message in messages):
        raise Error(f'{entry.where}: messages must be objects, each with a "role" and a "content"')
    if system is None or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": system}, *messages]


def _answer_one(model: LanguageModel, prompt: Prompt, args: argparse.Namespace, options: BatchOptions) -> Report:
    report = model.generate(prompt, raw=args.raw, on_text=None if args.json else _show, **options)
    if args.json:
        console.print_json(report)
    else:
        _show("\n")
        _show_logprobs(report)
    _note_speed(report)
    return report


def _answer_batch(model: LanguageModel, entries: Sequence[Entry], args: argparse.Namespace, options: Any) -> Report:
    prompts = [_prompt(entry, args) for entry in entries]
    own: Any = [{key: value for key, value in entry.options.items() if key in options} for entry in entries]
    with console.progress("answering") as progress:
        report = model.generate_batch(
            prompts, raw=args.raw, batch=args.batch, per_prompt=own, progress=progress, **options
        )
    for entry, generation in zip(entries, report["generations"], strict=True):
        if (name := entry.options.get("name")) is not None:
            generation["name"] = name
    if args.json:
        console.print_json(report)
        return report
    for number, generation in enumerate(report["generations"], 1):
        _show(f"[{generation.get('name', number)}] {generation['text']}\n")
        _show_logprobs(generation)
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
            console.note("\n(interrupted; this turn is forgotten)")
            continue
        _show("\n")
        _show_logprobs(report)
        _note_speed(report)
        if is_first:
            console.note_run(report["run"])
        is_first = False


def _turns() -> Iterator[str]:
    if not sys.stdin.isatty():
        for number, data in enumerate(sys.stdin.buffer, 1):
            yield from filled_lines(decode_text(data, f"line {number} of the input"))
        return
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (gives input() line editing and history)
    console.note("Ctrl-C stops an answer; Ctrl-D leaves.")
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


def _show_logprobs(report: Report) -> None:
    def describe(token: Report) -> str:
        return f"{token['logprob']:8.4f} {token['text']!r}"

    for token in report.get("logprobs", ()):
        _show("  ".join([f"{describe(token):<28}", *map(describe, token["top"])]).rstrip() + "\n")


def _note_speed(report: Report) -> None:
    prompt = f"{report['prompt_tokens'] - report['reused_tokens']} prompt tokens"
    answer = f"{len(report['token_ids'])} new tokens"
    if report["prefill_tokens_per_second"]:
        prompt += f" at {report['prefill_tokens_per_second']:.1f} tokens/s"
    if report["decode_tokens_per_second"]:
        answer += f" at {report['decode_tokens_per_second']:.1f} tokens/s"
    if report["drafted_tokens"]:
        answer += f" ({report['accepted_drafts']} of {report['drafted_tokens']} drafts accepted)"
    console.note(f"{prompt}, {answer}{_ENDINGS.get(report['finish_reason'], '')}")


def _assignment(text: str) -> tuple[str, Any]:
    """NAME=VALUE, where a VALUE that is not JSON is a string. Python's True and False count as JSON."""
    name, equals, value = text.partition("=")
    if not (name.isidentifier() and equals):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text}")
    try:
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return name, value
