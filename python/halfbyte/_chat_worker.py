"""The process in which chat templates run: a script, which does not import halfbyte.

Its arguments are a limit on its memory and where to find modules. Each request and each answer is a line of JSON, which
cannot carry code. A request without variables asks for the names of those that the template reads.
"""

import json
import resource
import signal
import sys
from datetime import datetime
from functools import cache
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    import jinja2


@cache
def _compile(source: str) -> "jinja2.Template":
    return _sandbox().from_string(source)


def _sandbox() -> "jinja2.Environment":
    """The dialect of Jinja that chat templates are written in. They come with downloads, so they reach no objects."""
    from jinja2.ext import Extension
    from jinja2.nodes import Node
    from jinja2.parser import Parser
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class GenerationTag(Extension):
        """`{% generation %}` marks the answers for training, and changes no text."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Parser) -> list[Node]:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def refuse(reason: str) -> NoReturn:
        raise ValueError(reason)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", GenerationTag]
    )
    # Jinja's own filter escapes HTML.
    environment.filters["tojson"] = lambda value, ensure_ascii=False, **style: json.dumps(
        value, ensure_ascii=ensure_ascii, **style
    )
    environment.globals.update(raise_exception=refuse, strftime_now=lambda pattern: datetime.now().strftime(pattern))
    return environment


def _render(source: str, variables: dict[str, Any], longest: int) -> str:
    pieces = []
    length = 0
    if "fixed_date" in variables:
        variables["strftime_now"] = datetime.fromisoformat(variables["fixed_date"]).strftime
    for piece in _compile(source).generate(variables):
        if (length := length + len(piece)) > longest:
            raise ValueError(f"its text passes the limit of {longest:,} characters")
        pieces.append(piece)
    return "".join(pieces)


def _variables(source: str) -> list[str]:
    from jinja2.meta import find_undeclared_variables

    names = find_undeclared_variables(_sandbox().parse(source))
    return [*names, "fixed_date"] if "strftime_now" in source else [*names]


def _serve(memory_bytes: int) -> None:
    inherited, _ = resource.getrlimit(resource.RLIMIT_AS)
    if inherited != resource.RLIM_INFINITY:
        memory_bytes = min(memory_bytes, inherited)
    resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))
    _sandbox()  # its imports do not count against a template
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for request in sys.stdin.buffer:
        source, variables, seconds, longest = json.loads(request)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # which ends the process, even inside a library call
        answer: dict[str, object]
        try:
            answer = (
                {"names": _variables(source)} if variables is None else {"text": _render(source, variables, longest)}
            )
        except MemoryError:
            answer = {"error": f"it was stopped at the limit of {memory_bytes // 10**6:,} MB of memory"}
        except Exception as error:  # a template is a program, and can fail in any way
            answer = {"error": str(error)[:1000]}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    sys.path[:] = sys.argv[2:]
    _serve(int(sys.argv[1]))
