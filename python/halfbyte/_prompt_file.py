"""A file of prompts, for `generate` and `video`: plain text, JSON Lines or a JSON list."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from halfbyte._core import Error
from halfbyte._text import read_text

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_SEPARATOR = re.compile(r"\s*-{3,}\s*")
_JSON_OPENING = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*"(?s:.*)"\s*\]\s*\Z')
_SPACE = re.compile(r"\s*")
_WORDS = {str: "a string", int: "a whole number", float: "a number", bool: "true or false", list: "a list"}


@dataclass
class Entry:
    where: str  # for messages
    prompt: str
    options: dict[str, Any] = field(default_factory=dict)
    is_line: bool = False  # of a plain file without separators


def read_entries(path: Path, kinds: Mapping[str, type], *, strip: bool = True) -> list[Entry]:
    """`kinds` are the keys that an object may have beside "prompt". One with "messages" needs no prompt."""
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv", ".yaml", ".yml", ".rtf"):
        raise Error(f"{path}: prompts are read from plain text, .jsonl or .json, not from {suffix}")
    text = read_text(path)
    if suffix in JSON_SUFFIXES or _JSON_OPENING.match(text):
        entries = [_entry(item, where, {"prompt": str, **kinds}) for where, item in json_items(text, path)]
    else:
        entries = _plain_entries(text, path, strip)
    if not entries:
        raise Error(f"{path} holds no prompt")
    return entries


def _plain_entries(text: str, path: Path, strip: bool) -> list[Entry]:
    """One prompt a line; or, if a line is `---`, the prompts between such lines."""
    lines = text.split("\n")
    has_separators = any(map(_SEPARATOR.fullmatch, lines))
    entries: list[Entry] = []
    is_open = False
    for number, whole in enumerate(lines, 1):
        line = whole.rstrip() if strip else whole
        if _SEPARATOR.fullmatch(line):
            is_open = False
        elif is_open:
            entries[-1].prompt += "\n" + line
        elif line.strip():
            entries.append(Entry(f"{path}: line {number}", line, is_line=not has_separators))
            is_open = has_separators
    for entry in entries:
        entry.prompt = entry.prompt.strip(None if strip else "\n")
    return entries


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice")
    return dict(pairs)


def json_items(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """Any run of JSON values, so the suffix need not be right. A list, also under "prompts", stands for its items."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    start, end, line = 0, 0, 1
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        line += text.count("\n", start, space.end())
        start = space.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise Error(f"{path}: line {error.lineno} is not valid JSON: {error.msg} (column {error.colno})") from None
        except (ValueError, RecursionError) as error:
            raise Error(f"{path}: line {line} is not valid JSON: {error}") from None
        if isinstance(value, dict) and list(value) == ["prompts"]:
            value = value["prompts"]
        if isinstance(value, list):
            yield from ((f"{path}: entry {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"{path}: line {line}", value


def _entry(item: Any, where: str, kinds: Mapping[str, type]) -> Entry:
    if isinstance(item, str):
        return Entry(where, item)
    given = {key: value for key, value in item.items() if value is not None} if isinstance(item, dict) else {}
    if ("prompt" in given) == ("messages" in given and "messages" in kinds):
        other = ' or a list under "messages"' * ("messages" in kinds)
        raise Error(f'{where} must be a string, or an object with a string under "prompt"{other}')
    if unknown := set(item) - set(kinds):
        raise Error(f"{where}: unknown key {min(unknown)!r}; expected one of {', '.join(kinds)}")
    options = {key: _typed(key, value, kinds[key], where) for key, value in given.items()}
    return Entry(where, options.pop("prompt", ""), options)


def _typed(key: str, value: Any, kind: type, where: str) -> Any:
    is_number = isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 2**63
    if is_number and (kind is float or value == int(value)) if kind in (int, float) else isinstance(value, kind):
        return kind(value) if kind is float or kind is int else value
    raise Error(f"{where}: {key} is {json.dumps(value)}, but must be {_WORDS[kind]}")
