"""Write text with a language model; without --prompt, chat with it.

Several prompts decode together as a batch.
In a chat, Ctrl-C drops the answer under way and Ctrl-D leaves. Input that is piped in is one turn a line.
"""

import argparse
import contextlib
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
from halfbyte._text import LONGEST_PROMPT, decode_text, filled_lines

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
    about = "the user's message, or - for standard input; repeat it for a batch"
    source.add_argument("--prompt", type=flags.text, action="append", metavar="TEXT", help=about)
    source.add_argument("--prompts", type=Path, metavar="FILE", help="a batch of prompts: text, .jsonl or .json")
    flags.add_integer(parser, "--batch", "B", "the most prompts that decode together", 16)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--system", type=flags.text, metavar="TEXT", help="the system message")
    form.add_argument("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    flags.add_template_variables(parser)
    flags.add_integer(parser, "--max-tokens", "N", "default: the model's limit, if it has one", least=0)
    about = "end the answer before this text; may be repeated"
    flags.add_repeated(parser, "--stop", "TEXT", about)
    flags.add_drafts(parser)
    about = "report each token's log-probability, and the N likeliest tokens'"
    flags.add_integer(parser, "--logprobs", "N", about, least=0, most=_core.MOST_TOP_TOKENS)
    flags.add_language_loras(parser)
    group = parser.add_argument_group("sampling (defaults come from the model's generation_config.json)")
    group.add_argument("--temperature", type=float, metavar="T", help="0 is greedy decoding")
    flags.add_integer(group, "--top-k", "K", "draw from the K most probable tokens; 0 for all", least=0)
    group.add_argument("--top-p", type=float, metavar="P", help="nucleus sampling: the fewest that reach P")
    group.add_argument("--min-p", type=float, metavar="P", help="drop tokens below this share of the likeliest")
    group.add_argument("--repetition-penalty", type=float, metavar="X", help="on tokens seen so far; 1 for none")
    group.add_argument("--presence-penalty", type=float, metavar="X", help="on tokens in the answer so far; -2 to 2")
    group.add_argument("--frequency-penalty", type=float, metavar="X", help="the same, for each time; -2 to 2")
    flags.add_seed(group, "of the draws")
    flags.add_generation_config(group)
    flags.add_options(parser, "language", "memory")


def run(args: argparse.Namespace) -> int:
    entries = [Entry("--prompt", prompt) for prompt in _prompts(args)]
    if args.prompts is not None:
        entries = read_entries(args.prompts, _KINDS, strip=not args.raw)
    if not entries and (args.json or args.raw):
        raise Error(f"{'--json' if args.json else '--raw'} needs --prompt")
    model = flags.language_model(flags.model_path(args), flags.load_options(args), args.lora)
    options: Any = flags.given(args, *_NUMBERS, "drafts", "logprobs", "stop")
    options["generation_config"] = dict(args.generation_config)
    options["template_variables"] = flags.template_variables(args, model, raw=args.raw)
    if not entries:
        _chat(model, args.system, options)
        return 0
    if len(entries) == 1 and args.prompts is None:
        report = _answer_one(model, _prompt(entries[0], args), args, options)
    else:
        report = _answer_batch(model, entries, args, options)
    console.note_run(report["run"])
    return 0


def _prompts(args: argparse.Namespace) -> list[str]:
    given: list[str] = args.prompt or []
    if "-" not in given:
        return given
    most_bytes = 4 * LONGEST_PROMPT
    if len(data := sys.stdin.buffer.read(most_bytes + 1)) > most_bytes:
        raise Error(f"the input is longer than the limit of {LONGEST_PROMPT:,} characters")
    if not (piped := decode_text(data, "the input")).strip():
        raise Error("--prompt - reads standard input, which is empty")
    return [(piped if args.raw else piped.rstrip("\n")) if prompt == "-" else prompt for prompt in given]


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
    report = model.generate(prompt, raw=args.raw, **options, **({} if args.json else _streaming()))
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
        if generation.get("reasoning"):
            console.note(generation["reasoning"])
        _show(f"[{generation.get('name', number)}] {generation['text']}\n")
        _show_logprobs(generation)
        _note_speed(generation)
    return report


def _chat(model: LanguageModel, system: str | None, options: BatchOptions) -> None:
    chat = model.chat(system=system)
    is_first = True
    for line in _turns():
        try:
            report = chat.send(line, **options, **_streaming())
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


def _streaming() -> Any:
    """Callbacks that show an answer on stdout, and reasoning that comes apart from it on stderr."""
    is_reasoning = False

    def on_reasoning(piece: str) -> None:
        nonlocal is_reasoning
        is_reasoning = True
        print(console.plain(piece), end="", file=sys.stderr, flush=True)

    def on_text(piece: str) -> None:
        nonlocal is_reasoning
        if is_reasoning:
            console.note("\n")
        is_reasoning = False
        _show(piece)

    return {"on_text": on_text, "on_reasoning": on_reasoning}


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
