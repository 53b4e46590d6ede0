"""A file of prompts, as clips."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from halfbyte import _prompt_file
from halfbyte._core import Error
from halfbyte._video import spellings

_FILES = ("first_frame", "last_frame", "soundtrack", "source", "mask", "extend")
_KINDS: dict[str, type] = {
    **dict.fromkeys(("name", *_FILES, "mask_frames", "sampler", "schedule", "preset", "sparse"), str),
    **dict.fromkeys(("width", "height", "frames", "steps", "seed", "reference_size", "overlap"), int),
    **dict.fromkeys(("shift_video", "shift_audio", "sol_tau", "vsa_sparsity", "strength"), float),
    **dict.fromkeys(("references", "guides", "lora", "seeds", "step_cache"), object),
    "sigmas": list,
    "fast": bool,
}
# The later sections of H3's structured prompts, which stand on lines of their own.
_SECTIONS = ("overall_soundscape:", "non_diegetic_music:")


@dataclass
class Entry(_prompt_file.Entry):
    name: str = ""
    is_numbered: bool = False  # named by its place in the file, from 0001, for want of a name of its own
    is_still: bool = False  # its name ends in .png


def read_prompts(path: Path, seeds: Sequence[int] = ()) -> list[Entry]:
    """`seeds` are for the entries that have none of their own."""
    owners: dict[str, Entry] = {}
    for number, read in enumerate(_prompt_file.read_entries(path, _KINDS), 1):
        if read.is_line and read.prompt.startswith(_SECTIONS):
            raise Error(
                f"{read.where} continues the prompt before it; end each prompt of several lines with a line ---"
            )
        with naming(read):
            own = _clip(read, number, path.parent)
        for entry in sweep(own, own.options.pop("seeds", () if "seed" in own.options else seeds)):
            if (owner := owners.setdefault(entry.name.casefold(), entry)) is not entry:
                raise Error(f"{entry.where}: the name {entry.name!r} is taken by {owner.where}")
    return list(owners.values())


def sweep(entry: Entry, seeds: Sequence[int]) -> list[Entry]:
    """The entry once for each seed, or itself if there are none."""
    stem = f"{entry.name}-" if entry.name else ""
    return [replace(entry, name=f"{stem}seed{seed}", options=entry.options | {"seed": seed}) for seed in seeds] or [
        entry
    ]


def shows_pictures(entries: Sequence[Entry]) -> bool:
    """To the text encoder, which then needs its vision tower."""
    return any(entry.options.get(key) for entry in entries for key in ("first_frame", "last_frame", "references"))


@contextmanager
def naming(entry: _prompt_file.Entry) -> Iterator[None]:
    """Makes an error say which entry it is about."""
    try:
        yield
    except Error as error:
        raise Error(f"{entry.where}: {error}" if entry.where else str(error)) from None


def _is_number(value: object) -> bool:
    return type(value) in (int, float) and abs(value) < 2**63  # type: ignore[arg-type]


def _strings(options: dict[str, Any], key: str) -> list[str]:
    values = options[key] if isinstance(options[key], list) else [options[key]]
    if not all(isinstance(value, str) for value in values):
        raise Error(f"{key} must be a string, or a list of strings")
    return values


def _find_files(options: dict[str, Any], folder: Path) -> None:
    """Paths start from the file's folder. A LoRA that is not there may be a name in ComfyUI's."""

    def place(text: str) -> str:
        return str(folder / os.path.expanduser(text))  # noqa: PTH111 (never raises)

    for key in options.keys() & _FILES:
        options[key] = Path(place(options[key]))
    if "references" in options:
        options["references"] = list(map(place, _strings(options, "references")))
    if "guides" in options:
        options["guides"] = [spellings.guide(place(text)) for text in _strings(options, "guides")]
    if "lora" in options:
        texts = _strings(options, "lora")
        nearby = [spellings.lora(place(text)) for text in texts]
        pairs = zip(nearby, texts, strict=True)
        options["lora"] = dict(near if os.path.exists(near[0]) else spellings.lora(text) for near, text in pairs)  # noqa: PTH110


def _clip(entry: _prompt_file.Entry, number: int, folder: Path) -> Entry:
    options = entry.options
    _find_files(options, folder)
    if "mask_frames" in options:
        options["mask_frames"] = spellings.frame_range(options["mask_frames"])
    if "seeds" in options:
        if "seed" in options:
            raise Error("give either seed or seeds")
        seeds = options["seeds"]
        options["seeds"] = spellings.seeds(",".join(map(str, seeds)) if isinstance(seeds, list) else str(seeds))
    if not all(_is_number(level) for level in options.get("sigmas", ())):
        raise Error("sigmas must be a list of numbers")
    if not isinstance(cache := options.get("step_cache", False), bool) and not _is_number(cache):
        raise Error("step_cache must be true, false or a threshold")
    name = re.sub(r"(?i)\.(mp4|y4m|png)$", "", given := options.pop("name", ""))
    if not name.isprintable() or re.search(r"[/\\]|^\.", name):
        raise Error(f"the name {name!r} must be a plain file name")
    return Entry(
        entry.where,
        entry.prompt,
        options,
        name=name or f"{number:04}",
        is_numbered=not name,
        is_still=bool(name) and given.lower().endswith(".png"),
    )
