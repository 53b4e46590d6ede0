"""Chooses a pipeline's parts on the Hub by their headers, and fetches only those.

The search of a local folder does the choosing, on a temporary copy of the repository whose weights are holes.
"""

import glob
import json
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from halfbyte import _core, _hub, _hub_tensors
from halfbyte._comfy_folders import KINDS
from halfbyte._core import Error
from halfbyte._text import read_text

TOKENIZER_FILES = ["tokenizer.json", "vocab.json", "merges.txt"]
Search = Callable[[Path], dict[str, Any]]

_INDEXES = ["modular_model_index.json", "model_index.json"]
_CONFIGS = ["*config.json", "*metadata.json", "*.safetensors.index.json", "*fastvideo_inference.json"]
_REQUESTS = 8


def fetch_folder(repository: str, inside: str, part: str) -> Path:
    """One part that the user named."""
    is_nested = part == "video_vae"  # the original layout has its weights in `source`
    snapshot = _hub.download(repository, inside, ["*.json"], None, deep=is_nested)
    _hub.fetch_neighbours(repository, inside, snapshot.name)
    return _hub.fetch_weights(
        repository, inside, snapshot, lambda tensor: _is_read(part, tensor, with_pictures=True), deep=is_nested
    )


def fetch_parts(
    repository: str,
    inside: str,
    revision: str | None,
    missing: Sequence[str],
    search: Search,
    *,
    with_pictures: bool,
    for_references: bool,
) -> dict[str, Any]:
    """What `search` finds in that folder of the repository, with the `missing` parts fetched."""
    snapshot = _hub.download(repository, inside, [*_INDEXES, "LICENSE*"], revision)
    root = snapshot / inside
    try:
        sizes = _list_files(repository, inside, snapshot.name)
    except Exception:  # offline, where what was fetched before will do
        if any(root.rglob("*.safetensors")):
            return search(root)
        raise
    folders = _subfolders(root)
    if for_references and "transformer_ref" in folders:
        folders["transformer"] = folders["transformer_ref"]
    small = [*_CONFIGS, *(f"{folders.get('tokenizer', 'tokenizer')}/{name}" for name in TOKENIZER_FILES)]
    _hub.download(repository, inside, small if "tokenizer" in missing else _CONFIGS, snapshot.name, deep=True)
    shown = {name: sizes[name] for name in _without_unread(_candidates(sizes, folders, missing), root, with_pictures)}

    with tempfile.TemporaryDirectory() as temporary:
        # Deep enough that the search, which looks beside a folder too, sees nothing else.
        mirror = Path(temporary, "a", "b", "c")
        _mirror(f"{repository}@{snapshot.name}/{inside}".rstrip("/"), root, mirror, shown)
        label = f"{repository}/{inside}".rstrip("/")
        try:
            found = search(mirror)
        except Error as error:
            raise Error(str(error).replace(str(mirror), label)) from None
    chosen = {
        part: Path(path).relative_to(mirror)
        for part, path in found["paths"].items()
        if mirror in Path(path, "x").parents
    }
    weights = [path for part, path in chosen.items() if part != "tokenizer"]
    if wanted := [glob.escape(name) for name in shown if any(map(Path(name).is_relative_to, weights))]:
        _hub.download(repository, inside, wanted, snapshot.name, deep=True)
    found["paths"] |= {part: str(root / path) for part, path in chosen.items()}
    found["folder"] = found["folder"].replace(str(mirror), str(root))
    found["notes"] = [line.replace(str(mirror), label) for line in found["notes"]]
    return found


def _is_read(part: str, tensor: str, *, with_pictures: bool) -> bool:
    return part != "text_encoder" or _core.text_encoder_reads(tensor, with_pictures)


def _list_files(repository: str, inside: str, commit: str) -> dict[str, int]:
    """The size of each safetensors file, by its path from the folder."""
    from huggingface_hub import HfApi

    listing = HfApi().model_info(repository, revision=commit, files_metadata=True).siblings or []
    prefix = inside.rstrip("/") + "/" if inside else ""
    return {
        _hub.require_inside(file.rfilename.removeprefix(prefix), repository): file.size or 0
        for file in listing
        if file.rfilename.startswith(prefix) and file.rfilename.endswith(".safetensors")
    }


def _subfolders(root: Path) -> dict[str, str]:
    """Each component's folder, by the index. An empty key says that there is one."""
    index = next((root / name for name in _INDEXES if (root / name).exists()), None)
    if index is None:
        return {}
    try:
        entries = {key: entry for key, entry in json.loads(read_text(index)).items() if isinstance(entry, list)}
        folders = {key: (entry[2].get("subfolder") if entry[2:] else None) or key for key, entry in entries.items()}
        return {"": "."} | {key: _hub.require_inside(folder, index) for key, folder in folders.items()}
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise Error(f"{index} is not the index of a pipeline: {error!r}") from None


def _candidates(names: Iterable[str], folders: dict[str, str], missing: Sequence[str]) -> set[str]:
    """The files whose headers are worth reading: for each part those in its usual folder, or failing that all."""
    keys = {"denoiser": "transformer", "video_vae": "video_vae" if "video_vae" in folders else "vae"}
    candidates: set[str] = set()
    for part in filter(KINDS.__contains__, missing):
        key = keys.get(part, part)
        usual = [folders.get(key, key)] if folders else KINDS[part]
        candidates.update([name for name in names if any(map(Path(name).is_relative_to, usual))] or names)
    return candidates


def _without_unread(names: set[str], root: Path, with_pictures: bool) -> set[str]:
    """Where a folder has an index, only the shards that it names count, and of a text encoder's only those that run."""
    for folder in {Path(name).parent for name in names}:
        if index := next(iter(sorted((root / folder).glob("*.safetensors.index.json"))), None):
            _hub.limit_json(index.stat().st_size, index)
            shards = _hub.read_index(index.read_bytes(), index)
            part = "text_encoder" if any("embed_tokens." in tensor for tensor in shards) else ""
            read = {shard for tensor, shard in shards.items() if _is_read(part, tensor, with_pictures=with_pictures)}
            here = {Path(name).name for name in names if Path(name).parent == folder}
            # A stale index yields to a whole file, or to the shards that are there.
            kept = (here & set(_hub.WHOLE_FILES) - set(shards.values())) or here & read or here
            names = names - {str(folder / name) for name in here - kept}
    return names


def _mirror(remote: str, root: Path, mirror: Path, sizes: dict[str, int]) -> None:
    """Links what has been fetched into `mirror`, and puts a hollow copy there of each other file in `sizes`."""
    mirror.mkdir(parents=True)
    fetched = {str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()}
    linked = {name for name in fetched if name in sizes or not fnmatch(name, "*.safetensors")}
    for name in linked | sizes.keys():
        (mirror / name).parent.mkdir(parents=True, exist_ok=True)
    for name in linked:
        (mirror / name).symlink_to(root / name)

    def copy(name: str) -> None:
        _hub_tensors.copy_hollow(f"{remote}/{name}", sizes[name], mirror / name)

    with ThreadPoolExecutor(_REQUESTS) as pool:
        list(pool.map(copy, sizes.keys() - linked))
