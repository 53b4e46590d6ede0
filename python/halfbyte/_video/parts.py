"""Finds the parts of a pipeline, and fetches from the Hub only those that a run needs."""

import argparse
import glob
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from halfbyte import _core, _flags, _hub
from halfbyte._calls import FilePath
from halfbyte._console import note
from halfbyte._core import Error
from halfbyte._text import read_text

PARTS = ("denoiser", "text_encoder", "video_vae", "audio_vae", "tokenizer")
DECODERS = ("video_vae", "audio_vae")
# H3's vocabulary is this model's, which is neither gated nor under H3's licence.
USUAL_TOKENIZER = "Qwen/Qwen3-VL-32B-Instruct"

_INDEXES = ["modular_model_index.json", "model_index.json"]
_TOKENIZER_FILES = ["tokenizer.json", "vocab.json", "merges.txt"]
# A repository of single files shows no keys before a download, so there the names choose, and the keys then confirm.
_SINGLE_FILES = {
    "denoiser": ("diffusion_models/", "h3"),
    "text_encoder": ("text_encoders/", "qwen"),
    "video_vae": ("vae/", "video"),
    "audio_vae": ("vae/", "audio"),
}


@dataclass
class Found:
    paths: dict[str, str]
    shifts: dict[str, float]
    notes: list[str]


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
    choices: _core.Choices,
    needed: Sequence[str] = PARTS,
    *,
    with_pictures: bool = True,
) -> Found:
    if unknown := set(named) - set(PARTS):
        raise Error(f"unknown part {min(unknown)!r}: expected one of {', '.join(PARTS)}")
    paths = {part: str(_resolve_part(part, path)) for part, path in named.items() if part in needed}
    name = _hub.hub_name(model)
    if name is None or name[0].endswith(".safetensors"):
        root = _hub.resolve(model, revision)
    else:
        with _hub.explaining_failure(model):
            missing = [part for part in needed if part not in paths]
            root = _fetch(name["repository"], name["inside"] or "", revision, missing, paths, with_pictures)
    found = Found(**_core.find_parts(str(root), paths, list(needed), choices))
    if "tokenizer" in needed and "tokenizer" not in found.paths:
        try:
            found.paths["tokenizer"] = str(_resolve_part("tokenizer", USUAL_TOKENIZER))
        except Error as error:
            advice = "name a folder with Qwen's tokenizer.json, or vocab.json and merges.txt, with --tokenizer"
            raise Error(f"{model} has no tokenizer, and none could be fetched; {advice}\n  {error}") from None
    return found


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("parts, in place of MODEL's (each a file, a folder or a Hub name)")
    for part in PARTS:
        group.add_argument(
            "--" + part.replace("_", "-"),
            metavar="PATH",
            help=f"the {part.replace('_', ' ').replace('vae', 'VAE')} to use",
        )


def find_for(args: argparse.Namespace, needed: Sequence[str], *, with_pictures: bool) -> Found:
    """`find` for a command's MODEL and `add_flags`. It prints what it found."""
    named = {part: getattr(args, part) for part in PARTS if getattr(args, part) is not None}
    found = find(args.model, args.revision, named, _flags.choices(args), needed, with_pictures=with_pictures)
    for line in [*(f"{part}: {path}" for part, path in found.paths.items()), *found.notes]:
        note(line)
    if "ref2v" in "/".join(Path(found.paths.get("denoiser", "")).parts[-2:]).lower():
        note("warning: by its name this denoiser is for references; the FL2VA one is for prompts and keyframes")
    return found


def denoiser_in(args: argparse.Namespace) -> str | None:
    """The denoiser that `video` would take, if MODEL is a pipeline's folder on this machine."""
    folder = str(Path(args.model).expanduser())
    if not args.model or not _core.is_pipeline_folder(folder):
        return None
    denoiser = find(folder, args.revision, {}, _flags.choices(args), ["denoiser"]).paths["denoiser"]
    note(f"denoiser: {denoiser}")
    return denoiser


def usual_cache() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (never raises)
    return Path(home, "halfbyte")


def _resolve_part(part: str, path: FilePath) -> Path:
    name = _hub.hub_name(path)
    if name is None or name[0].endswith(".safetensors"):
        local = _hub.resolve(path)
        return _tokenizer_in(local) if part == "tokenizer" else local
    repository, inside = name["repository"], name["inside"] or ""
    with _hub.explaining_failure(path):
        if part == "tokenizer":
            files = [*_TOKENIZER_FILES, *(f"tokenizer/{file}" for file in _TOKENIZER_FILES)]
            return _tokenizer_in(_hub.download(repository, inside, files, None, deep=True) / inside)
        return _fetch_folder(repository, inside, None, part, with_pictures=True)


def _tokenizer_in(path: Path) -> Path:
    """A pipeline keeps its tokenizer one folder down."""
    is_here = any((path / name).exists() for name in _TOKENIZER_FILES)
    return path / "tokenizer" if not is_here and (path / "tokenizer").is_dir() else path


def _fetch_folder(repository: str, inside: str, revision: str | None, part: str, with_pictures: bool) -> Path:
    def is_read(tensor: str) -> bool:
        return part != "text_encoder" or _core.text_encoder_reads(tensor, with_pictures)

    is_nested = part == "video_vae"  # the original layout has its weights in `source`
    snapshot = _hub.download(repository, inside, ["*.json"], revision, deep=is_nested)
    shards = _hub.weight_patterns(snapshot / inside, is_read)
    return _hub.download(repository, inside, shards, snapshot.name, deep=is_nested) / inside


def _fetch(
    repository: str, inside: str, revision: str | None, needed: list[str], paths: dict[str, str], with_pictures: bool
) -> Path:
    """Returns the folder to search, and adds to `paths` the single files that it chose."""
    snapshot = _hub.download(repository, inside, [*_INDEXES, "LICENSE*"], revision)
    root = snapshot / inside
    index = next((root / name for name in _INDEXES if (root / name).exists()), None)
    if index is None:
        root.mkdir(parents=True, exist_ok=True)
        paths.update(_fetch_single_files(repository, inside, snapshot, needed))
        return root
    folders = _subfolders(index)
    small = [f"{folders.get(key, key)}/*.json" for key in ("scheduler", "audio_scheduler")]
    small += ["processor/preprocessor_config.json"]
    small += [f"{folders.get('tokenizer', 'tokenizer')}/{name}" for name in _TOKENIZER_FILES if "tokenizer" in needed]
    _hub.download(repository, inside, small, snapshot.name, deep=True)
    keys = {"denoiser": "transformer", "video_vae": "video_vae" if "video_vae" in folders else "vae"}
    for part in needed:
        if part != "tokenizer":
            key = keys.get(part, part)
            _fetch_folder(repository, str(Path(inside, folders.get(key, key))), snapshot.name, part, with_pictures)
    return root


def _subfolders(index: Path) -> dict[str, str]:
    try:
        entries = {key: entry for key, entry in json.loads(read_text(index)).items() if isinstance(entry, list)}
        folders = {key: (entry[2].get("subfolder") if entry[2:] else None) or key for key, entry in entries.items()}
        return {key: _hub.require_inside(folder, index) for key, folder in folders.items()}
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise Error(f"{index} is not the index of a pipeline: {error!r}") from None


def _fetch_single_files(repository: str, inside: str, snapshot: Path, needed: list[str]) -> dict[str, str]:
    """Prefers as the search of a local folder does: the smallest denoiser and text encoder, and the largest VAEs."""
    from huggingface_hub import HfApi

    try:
        listing = HfApi().model_info(repository, revision=snapshot.name, files_metadata=True).siblings or []
    except Exception:  # offline, where what was fetched before will do
        if any(snapshot.rglob("*.safetensors")):
            return {}
        raise
    sizes = {os.path.relpath(file.rfilename, inside or "."): file.size or 0 for file in listing}
    chosen = {}
    for part in filter(_SINGLE_FILES.__contains__, needed):
        folder, word = _SINGLE_FILES[part]
        ranked = [
            (word not in name.lower(), "ref2v" in name.lower(), -size if part in DECODERS else size, name)
            for name, size in sizes.items()
            if name.startswith(folder) and name.endswith(".safetensors")
        ]
        if not ranked:
            flag = "--" + part.replace("_", "-")
            raise Error(f"{repository} has no pipeline index, and no .safetensors file under {folder}; use {flag}")
        chosen[part] = min(ranked)[-1]
    if chosen:
        _hub.download(repository, inside, [glob.escape(name) for name in chosen.values()], snapshot.name, deep=True)
    return {part: str(snapshot / inside / name) for part, name in chosen.items()}
