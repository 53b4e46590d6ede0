"""A file of prompts: plain text, JSON Lines or a JSON list."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from halfbyte._core import Error
from halfbyte._text import read_text

_KINDS: dict[str, type] = {
    **dict.fromkeys(("prompt", "name", "first_frame", "last_frame", "sampler", "schedule"), str),
    **dict.fromkeys(("width", "height", "frames", "steps", "seed"), int),
    **dict.fromkeys(("shift_video", "shift_audio"), float),
}
_SEPARATOR = re.compile(r"\s*-{3,}\s*")
# The later sections of H3's structured prompts, which stand on lines of their own.
_SECTIONS = ("overall_soundscape:", "non_diegetic_music:")


@dataclass
class Entry:
    where: str  # for messages
    prompt: str
    name: str = ""
    options: dict[str, Any] = field(default_factory=dict)


def read_prompts(path: Path) -> list[Entry]:
    """Entries without a name of their own are named by their place in the file, from 0001."""
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv", ".yaml", ".yml", ".rtf"):
        raise Error(f"{path}: prompts are read from plain text, .jsonl or .json, not from {suffix}")
    text = read_text(path)
    if suffix == ".json":
        listed = _parse(text, str(path))
        items = listed if isinstance(listed, list) else [listed]
        entries = [_entry(item, f"{path}: entry {number}", path) for number, item in enumerate(items, 1)]
    else:
        lines = {f"{path}: line {number}": line for number, line in enumerate(text.split("\n"), 1)}
        if suffix in (".jsonl", ".ndjson") or re.match(r'\s*\{\s*"', text):
            entries = [_entry(_parse(line, where), where, path) for where, line in lines.items() if line.strip()]
        else:
            entries = _plain_entries(lines)
    if not entries:
        raise Error(f"{path} holds no prompt")
    owners: dict[str, Entry] = {}
    for number, entry in enumerate(entries, 1):
        entry.name = entry.name or f"{number:04}"
        if (owner := owners.setdefault(entry.name.casefold(), entry)) is not entry:
            raise Error(f"{entry.where}: the name {entry.name!r} is taken by {owner.where}")
    return entries


def _plain_entries(lines: dict[str, str]) -> list[Entry]:
    """One prompt a line; or, if a line is `---`, the prompts between such lines."""
    has_separators = any(map(_SEPARATOR.fullmatch, lines.values()))
    entries: list[Entry] = []
    is_open = False
    for where, line in lines.items():
        if _SEPARATOR.fullmatch(line):
            is_open = False
        elif is_open:
            entries[-1].prompt += "\n" + line.rstrip()
        elif line.strip():
            if not has_separators and line.lstrip().startswith(_SECTIONS):
                raise Error(f"{where} continues the prompt before it; end each prompt of several lines with a line ---")
            entries.append(Entry(where, line.strip()))
            is_open = has_separators
    for entry in entries:
        entry.prompt = entry.prompt.strip()
    return entries


def _parse(text: str, where: str) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(dict(pairs)) < len(pairs):
            raise ValueError("an object has the same key twice")
        return dict(pairs)

    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise Error(f"{where} is not valid JSON: {error}") from None


def _entry(item: Any, where: str, path: Path) -> Entry:
    if isinstance(item, str):
        return Entry(where, item)
    if not isinstance(item, dict) or not isinstance(item.get("prompt"), str):
        raise Error(f'{where} must be a string, or an object with a string under "prompt"')
    if unknown := set(item) - set(_KINDS):
        raise Error(f"{where}: unknown key {min(unknown)!r}; expected one of {', '.join(_KINDS)}")
    options = {key: _typed(key, value, where) for key, value in item.items() if value is not None}
    for key in ("first_frame", "last_frame"):
        if key in options:
            options[key] = path.parent / Path(options[key]).expanduser()
    name = re.sub(r"(?i)\.(mp4|y4m)$", "", options.pop("name", ""))
    if not name.isprintable() or re.search(r"[/\\]|^\.", name):
        raise Error(f"{where}: the name {name!r} must be a plain file name")
    return Entry(where, options.pop("prompt"), name, options)


def _typed(key: str, value: Any, where: str) -> Any:
    kind = _KINDS[key]
    is_number = isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 2**63
    if isinstance(value, str) if kind is str else is_number and (kind is float or value == int(value)):
        return kind(value)
    expected = {str: "a string", int: "a whole number", float: "a number"}[kind]
    raise Error(f"{where}: {key} is {json.dumps(value)}, but must be {expected}")
