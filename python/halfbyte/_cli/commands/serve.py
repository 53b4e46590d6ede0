"""Serve a language model over the OpenAI API.

Requests join and leave one running batch. SIGTERM or Ctrl-C lets those under way finish, and a second one does not.
It needs the extra [serve].
"""

import argparse
import os
import re
import sys
from importlib.util import find_spec
from pathlib import Path

from halfbyte import _core
from halfbyte._cli import console, flags
from halfbyte._core import Error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    about = "the address to listen on; one that other machines reach needs --api-key; default: 127.0.0.1"
    parser.add_argument("--host", default="127.0.0.1", help=about)
    flags.add_integer(parser, "--port", "P", "0 takes a free one", 8000, least=0, most=65535)
    about = "what clients must send; default: $HALFBYTE_API_KEY, which other users cannot see in `ps`"
    parser.add_argument("--api-key", metavar="KEY", help=about)
    parser.add_argument("--name", help="the model's id in the API; default: its Hub name, or its folder's")
    flags.add_integer(parser, "--batch", "B", "the most sequences that decode together", 16, most=256)
    flags.add_integer(parser, "--queue", "N", "the most that wait besides; more get status 429", 256, least=0)
    about = "the budget for keys, values and states, such as 8G; default: from the free memory"
    parser.add_argument("--cache-memory", type=flags.spelled(_core.parse_bytes), metavar="SIZE", help=about)
    flags.add_integer(parser, "--drain-seconds", "S", "how long requests may go on after SIGTERM", 30, least=0)
    flags.add_drafts(parser)
    flags.add_language_loras(parser)
    flags.add_template_variables(parser)
    flags.add_generation_config(parser)
    flags.add_options(parser, "language", "memory")


def run(args: argparse.Namespace) -> int:
    if missing := [name for name in ("fastapi", "uvicorn", "prometheus_client") if find_spec(name) is None]:
        raise Error(f"serve needs {', '.join(missing)}: install halfbyte with its extra, as in pip install '.[serve]'")
    from halfbyte._serve import server
    from halfbyte._serve.engine import Engine
    from halfbyte._serve.served_model import Defaults, ServedModel

    api_key = _api_key(args)
    with server.bind(args.host, args.port, api_key is not None) as listener:
        model = flags.language_model(flags.model_path(args).absolute(), flags.load_options(args), args.lora)
        engine = Engine(model, args.batch, args.queue, args.cache_memory or 0, drafts=args.drafts)
        defaults = Defaults(dict(args.generation_config), flags.template_variables(args, model), args.drafts)
        served = ServedModel(model, _names(args), engine.scheduler.max_context, defaults)
        engine.check(served.default_settings())
        report = {
            "url": server.url_of(listener),
            "model": served.name,
            "max_context": served.max_context,
            "cache_budget_bytes": engine.scheduler.counters()["cache_budget_bytes"],
            "run": model._native.describe_run(),
        }
        console.note_run(report["run"])
        if served.why_no_chat:
            console.note(f"warning: only /v1/completions will answer: {served.why_no_chat}")

        def announce() -> None:
            console.print_report(report, args.json, _describe)
            sys.stdout.flush()

        server.serve(listener, served, engine, api_key=api_key, drain_seconds=args.drain_seconds, on_ready=announce)
    return 0


def _api_key(args: argparse.Namespace) -> str | None:
    key: str | None = os.environ.get("HALFBYTE_API_KEY") if args.api_key is None else args.api_key
    if key is not None and not re.fullmatch("[!-~]+", key):
        raise Error("the key in --api-key or HALFBYTE_API_KEY must be printable ASCII without spaces, and not empty")
    return key


def _names(args: argparse.Namespace) -> list[str]:
    if args.name is not None:
        return [args.name]
    path = Path(args.model).expanduser()
    return [Path(os.path.normpath(path.absolute())).name if path.exists() else args.model, args.model]


def _describe(report: dict[str, object]) -> None:
    print(f"Serving {report['model']} at {report['url']}, with contexts of up to {report['max_context']} tokens")
