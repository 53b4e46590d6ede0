"""Writes docs/reference/flags.md from the command's parser: python scripts/flag_reference.py"""

import argparse
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

from halfbyte._cli import command_parsers

PAGE = Path(__file__).parents[1] / "docs/reference/flags.md"
OPENING = """# Flags

`scripts/flag_reference.py` writes this page from the parser. Each command takes its own flags and the
[shared ones](#shared-flags) that name it."""

Entry = tuple[str, str]  # a group's title, and a flag's line


def entries_of(parser: argparse.ArgumentParser) -> Iterator[Entry]:
    for place, group in enumerate(parser._action_groups):
        title = "" if place < 2 else str(group.title)  # the first two are argparse's own
        for action in group._group_actions:
            if action.dest == "help":
                continue
            value = action.metavar or ("{" + ",".join(action.choices) + "}" if action.choices else action.dest.upper())
            value = "" if action.nargs == 0 else f"[{value}]" if action.nargs == "?" else value
            usage = " ".join([", ".join(action.option_strings), str(value)]).strip()
            required = " (required)" * (action.required and bool(action.option_strings))
            yield title, f"`{usage}`{required}: {(action.help or '') % vars(action)}"


def paragraphs(entries: Iterable[Entry], titled: set[str]) -> Iterator[str]:
    """Lists under their groups' titles, but for those that are in `titled` already."""
    for title, members in groupby(entries, key=lambda entry: entry[0]):
        if title and title not in titled:
            titled.add(title)
            yield f"{title[0].upper()}{title[1:]}:"
        yield "\n".join(f"- {line}" for _, line in members)


def render() -> str:
    parsers = command_parsers()
    users: dict[str, dict[str, str]] = defaultdict(dict)  # for each line, its title in each command that has it
    for name, parser in parsers.items():
        for title, line in entries_of(parser):
            users[line][name] = title
    shared: dict[tuple[str, ...], list[Entry]] = defaultdict(list)
    for line, titles in users.items():
        if len(titles) > 1:
            shared[tuple(titles)].append((min(titles.values()), line))

    blocks = [OPENING]
    for name, parser in parsers.items():
        blocks += [f"## {name}", textwrap.fill(" ".join(str(parser.description).split()), 120, break_on_hyphens=False)]
        blocks += paragraphs((entry for entry in entries_of(parser) if len(users[entry[1]]) == 1), set())
    blocks.append("## Shared flags")
    titled: set[str] = set()
    for names in sorted(shared, key=len, reverse=True):
        lacking = [name for name in parsers if name not in names]
        heading = ", ".join(names) if len(lacking) > 4 else f"All but {', '.join(lacking)}" if lacking else "All"
        blocks += [f"### {heading}", *paragraphs(shared[names], titled)]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
