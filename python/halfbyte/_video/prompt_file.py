"""A file of prompts, as clips."""

import re
from dataclasses import dataclass
from pathlib import Path

from halfbyte import _prompt_file
from halfbyte._core import Error

_KINDS: dict[str, type] = {
    **dict.fromkeys(("name", "first_frame", "last_frame", "sampler", "schedule", "preset", "sparse"), str),
    **dict.fromkeys(("width", "height", "frames", "steps", "seed"), int),
    **dict.fromkeys(("shift_video", "shift_audio", "sol_tau", "vsa_sparsity"), float),
    "sigmas": list,
    "step_cache": object,
    "fast": bool,
}
# The later sections of H3's structured prompts, which stand on lines of their own.
_SECTIONS = ("overall_soundscape:", "non_diegetic_music:")


@dataclass
class Entry(_prompt_file.Entry):
    name: str = ""
    is_numbered: bool = False  # named by its place in the file, from 0001, for want of a name of its own


def read_prompts(path: Path) -> list[Entry]:
    owners: dict[str, Entry] = {}
    for number, read in enumerate(_prompt_file.read_entries(path, _KINDS), 1):
        entry = _clip(read, number, path.parent)
        if (owner := owners.setdefault(entry.name.casefold(), entry)) is not entry:
            raise Error(f"{entry.where}: the name {entry.name!r} is taken by {owner.where}")
    return list(owners.values())


def _is_number(value: object) -> bool:
    return type(value) in (int, float) and abs(value) < 2**63  # type: ignore[arg-type]


def _clip(entry: _prompt_file.Entry, number: int, folder: Path) -> Entry:
    where, options = entry.where, entry.options
    if entry.is_line and entry.prompt.startswith(_SECTIONS):
        raise Error(f"{where} continues the prompt before it; end each prompt of several lines with a line ---")
    for key in ("first_frame", "last_frame"):
        if key in options:
            options[key] = folder / Path(options[key]).expanduser()
    if not all(_is_number(level) for level in options.get("sigmas", ())):
        raise Error(f"{where}: sigmas must be a list of numbers")
    if not isinstance(cache := options.get("step_cache", False), bool) and not _is_number(cache):
        raise Error(f"{where}: step_cache must be true, false or a threshold")
    name = re.sub(r"(?i)\.(mp4|y4m)$", "", options.pop("name", ""))
    if not name.isprintable() or re.search(r"[/\\]|^\.", name):
        raise Error(f"{where}: the name {name!r} must be a plain file name")
    return Entry(where, entry.prompt, options, name=name or f"{number:04}", is_numbered=not name)
