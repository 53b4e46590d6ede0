"""The `halfbyte` command."""

import argparse
import importlib
import io
import os
import pkgutil
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from halfbyte import Error, __version__
from halfbyte._cli import commands, console
from halfbyte._cli.console import note

BAD_INPUT = 2


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.color = False  # stdout would spell out Python 3.14's colours

    def error(self, message: str) -> NoReturn:
        super().error(console.plain(message))  # a shell's wildcard can bring in any name


def _build_parser(wanted: str | None) -> argparse.ArgumentParser:
    """The parser for every command, or, to import no more than a run needs, for `wanted` alone if that is one."""
    parser = _Parser(
        prog="halfbyte",
        description="Runs, fine-tunes and verifies models whose weights are 4-bit floats.",
        epilog="`halfbyte COMMAND --help` lists a command's flags.",
    )
    parser.add_argument("--version", action="version", version=f"halfbyte {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    for name in [wanted] if wanted in names else names:
        module = importlib.import_module(f"{commands.__name__}.{name}")
        about = module.__doc__ or ""
        command = subparsers.add_parser(name, help=about.partition("\n")[0], description=about, allow_abbrev=False)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print one JSON object on stdout")
        command.set_defaults(run=module.run)
    return parser


def command_parsers() -> dict[str, argparse.ArgumentParser]:
    """By name, for the flag reference and the tests of the manual."""
    return next(each.choices for each in _build_parser(None)._actions if isinstance(each, argparse._SubParsersAction))


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    _open_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model writes in any script, whatever the locale
    with console.guarded_streams():
        return _exit_status(words)


def _exit_status(words: list[str]) -> int:
    try:
        return _run(words)
    except KeyboardInterrupt:
        note("\nhalfbyte: interrupted")
        return 128 + signal.SIGINT
    except BrokenPipeError:  # the reader left, as `head` does
        return 128 + signal.SIGPIPE
    except (Error, OSError) as error:
        note(f"halfbyte: {error}")
        return BAD_INPUT
    except MemoryError:
        note("halfbyte: out of host memory. Ask for a smaller job, or close other programs")
        return BAD_INPUT


def _run(words: list[str]) -> int:
    try:
        args = _build_parser(words[0] if words else None).parse_args(words)
        for word in words:
            _require_text(word)
        return int(args.run(args))
    finally:
        _flush_results()


def _flush_results() -> None:
    try:
        sys.stdout.flush()
    except OSError:
        console.discard(sys.stdout)
        raise


def _open_closed_streams() -> None:
    """A daemon may start us without them. Python then has None, and would print stderr's lines on stdout."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115 (for the life of the process)


def _require_text(word: str) -> None:
    if not word.isascii() and (encoding := sys.getfilesystemencoding()) != "utf-8":
        raise Error(f"the argument {word!a} needs a UTF-8 locale, and this one is {encoding}; set PYTHONUTF8=1")
    try:
        word.encode()
    except UnicodeEncodeError:
        raise Error(f"the argument {word!a} is not UTF-8") from None
