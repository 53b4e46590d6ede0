"""What commands print. Results go to stdout; progress and remarks go to stderr."""

import json
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, TextIO

from halfbyte._calls import Progress, Report

# Every C0 and C1 control but the tab and the end of a line, and the overrides that reverse a line's text.
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202d\u202e]|\r(?!\n)")


def plain(text: str) -> str:
    """Spells out what a terminal would obey. Names and answers come from untrusted files."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


class _Stream:
    def __init__(self, stream: TextIO) -> None:
        self.unguarded = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unguarded, name)


class _Results(_Stream):
    def write(self, text: str) -> int:
        self.unguarded.write(plain(text))
        return len(text)


class _Remarks(_Stream):
    """A job goes on when nobody reads its remarks any more. Libraries' progress bars need their codes passed on."""

    def write(self, text: str) -> int:
        try:
            self.unguarded.write(text)
            self.unguarded.flush()
        except OSError:
            discard(self.unguarded)
        return len(text)


@contextmanager
def guarded_streams() -> Iterator[None]:
    """Inside, all that is printed on stdout is `plain`, and a stderr that fails is dropped."""
    streams: tuple[Any, Any] = _Results(sys.stdout), _Remarks(sys.stderr)
    with redirect_stdout(streams[0]), redirect_stderr(streams[1]):
        yield


def discard(stream: TextIO) -> None:
    """Sends all further output to the null device, and also what is buffered, which Python would try again at exit."""
    with Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def print_json(report: Mapping[str, Any]) -> None:
    print(json.dumps(report))


def print_report(report: Report, as_json: bool, for_people: Callable[[Report], object]) -> None:
    show = print_json if as_json else for_people
    show(report)


def figure(value: float | None, form: str = ".2e") -> str:
    """A number from a report, in which None stands for both NaN and infinity."""
    return "not finite" if value is None else format(value, form) if value else "0"


def note(text: str) -> None:
    print(plain(text), file=sys.stderr, flush=True)


@contextmanager
def noting_warnings() -> Iterator[None]:
    """Prints what the library warns of as remarks, without a line of source."""
    with warnings.catch_warnings():
        warnings.filterwarnings("default", category=UserWarning)
        warnings.showwarning = lambda message, *where, **how: note(f"warning: {message}")
        yield


def note_run(run: Mapping[str, Any]) -> None:
    """Says how a job ran, from the "run" member of its report."""
    where = run["card"] if "card" in run else f"{run['threads']} thread{'s' * (run['threads'] != 1)}"
    recipes = f" ({', '.join(run['recipes'])})" if run["recipes"] else ""
    used = f" ({', '.join(run['used'])})" if run["used"] else ""
    cache = ", FP8 cache" if run.get("fp8_cache") else ""
    note(
        f"{run['device']} ({where}), {run['dtype']}, {run['precision']}{recipes}{cache}, {run['kernels']} kernels{used}"
    )


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, numeric: Sequence[str] = ()) -> None:
    """Prints a table, with the `numeric` columns aligned right. Cells are wrapped on a terminal and never cut."""
    from rich.console import Console
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(plain(heading), justify="right" if heading in numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(plain(str(cell)) for cell in row))
    console = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 1000)
    # Writing by itself, rich would exit with 1 on a closed pipe, which here means a failed comparison.
    sys.stdout.flush()
    with console.capture() as drawn:
        console.print(table)
    print(drawn.get(), end="", file=getattr(sys.stdout, "unguarded", sys.stdout))  # the headings are bold


@contextmanager
def progress(label: str) -> Iterator[Progress]:
    """A `(done, total)` callback that draws a bar on a terminal, and nothing elsewhere."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress as Bars

    with Bars(console=Console(stderr=True), transient=True, redirect_stdout=False) as bars:
        task = bars.add_task(label, total=None)
        yield lambda done, total: bars.update(task, completed=done, total=total)
