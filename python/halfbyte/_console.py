"""What commands print. Results go to stdout; progress and remarks go to stderr."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

Progress = Callable[[int, int], None]


def print_json(report: Mapping[str, Any]) -> None:
    print(json.dumps(report))


def figure(value: float | None, form: str = ".2e") -> str:
    """A number from a report, in which None stands for both NaN and infinity."""
    return "not finite" if value is None else format(value, form) if value else "0"


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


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
        table.add_column(heading, justify="right" if heading in numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    console = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 1000)
    # Writing by itself, rich would exit with 1 on a closed pipe, which here means a failed comparison.
    sys.stdout.flush()
    with console.capture() as drawn:
        console.print(table)
    print(drawn.get(), end="")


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
