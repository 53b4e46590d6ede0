"""Finds the parts of a pipeline, and fetches from the Hub only those that a run needs."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from halfbyte import _core, _hub
from halfbyte._calls import FilePath
from halfbyte._comfy_folders import ComfyFolders
from halfbyte._core import Error
from halfbyte._video import hub_parts
from halfbyte._video.hub_parts import TOKENIZER_FILES

PARTS: Sequence[str] = _core.PARTS
DECODERS = ("video_vae", "audio_vae")
# H3's vocabulary is this model's, which is neither gated nor under H3's licence.
USUAL_TOKENIZER = "Qwen/Qwen3-VL-32B-Instruct"


@dataclass
class Found:
    paths: dict[str, str]
    folder: str  # the one that declares how to sample, if any
    notes: list[str]
    canvas: list[int]  # the rule of `_core.choose_canvas`
    reference_side: int
    is_for_references: bool
    comfy: ComfyFolders
    with_other_denoiser: Callable[[], "Found"]  # the same parts around the one for references, if the model has it


def is_pipeline(model: FilePath, path: Path) -> bool:
    """`path` is what `_hub.resolve` gave for `model`."""
    if _core.is_pipeline_folder(str(path)):
        return True
    is_bare = not path.is_file() and not any(path.glob("*.safetensors")) and not (path / "config.json").exists()
    return is_bare and _hub.hub_name(model) is not None


def find(
    model: FilePath,
    revision: str | None,
    named: Mapping[str, FilePath],
    asked: _core.LoadOptions,
    needed: Sequence[str] = PARTS,
    *,
    with_pictures: bool = True,
    for_references: bool = False,
) -> Found:
    if unknown := set(named) - set(PARTS):
        raise Error(f"unknown part {min(unknown)!r}: expected one of {', '.join(PARTS)}")
    name = _hub.hub_name(model)
    comfy = ComfyFolders() if name else ComfyFolders.around(Path(model).expanduser())
    paths = {part: str(_resolve_part(part, comfy.find(path, part))) for part, path in named.items() if part in needed}
    others = [str(folder) for folder in comfy.of(*PARTS)]

    def search(root: Path) -> dict[str, Any]:
        return dict(_core.find_parts(str(root), paths, list(needed), asked, with_pictures, for_references, others))

    @functools.cache
    def with_other_denoiser() -> Found:
        shared = {part: path for part, path in found.paths.items() if part != "denoiser" or part in named}
        return find(model, revision, shared, asked, needed, for_references=True)

    if name is None or name[0].endswith(".safetensors"):
        fields = search(_hub.resolve(model, revision))
    else:
        missing = [part for part in needed if part not in paths]
        with _hub.explaining_failure(model):
            place = name["repository"], name["inside"] or ""
            fields = hub_parts.fetch_parts(
                *place, revision, missing, search, with_pictures=with_pictures, for_references=for_references
            )
    found = Found(**fields, comfy=comfy, with_other_denoiser=with_other_denoiser)
    if "tokenizer" in needed and "tokenizer" not in found.paths:
        try:
            found.paths["tokenizer"] = str(_resolve_part("tokenizer", USUAL_TOKENIZER))
        except Error as error:
            advice = "name a folder with Qwen's tokenizer.json, or vocab.json and merges.txt, with --tokenizer"
            raise Error(f"{model} has no tokenizer, and none could be fetched; {advice}\n  {error}") from None
    return found


def usual_cache() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (never raises)
    return Path(home, "halfbyte")


def cache_folder(cache: FilePath | bool) -> str:
    """For the option `cache`: True is the usual folder, and False gives "" for none."""
    return "" if cache is False else str(usual_cache() if cache is True else Path(cache).expanduser())


def _resolve_part(part: str, path: FilePath) -> Path:
    name = _hub.hub_name(path)
    if name is None or name[0].endswith(".safetensors"):
        local = _hub.resolve(path)
        return _tokenizer_in(local) if part == "tokenizer" else local
    repository, inside = name["repository"], name["inside"] or ""
    with _hub.explaining_failure(path):
        if part == "tokenizer":
            files = [*TOKENIZER_FILES, *(f"tokenizer/{file}" for file in TOKENIZER_FILES)]
            return _tokenizer_in(_hub.download(repository, inside, files, None, deep=True) / inside)
        return hub_parts.fetch_folder(repository, inside, part)


def _tokenizer_in(path: Path) -> Path:
    """A pipeline keeps its tokenizer one folder down."""
    is_here = any((path / name).exists() for name in TOKENIZER_FILES)
    return path / "tokenizer" if not is_here and (path / "tokenizer").is_dir() else path
