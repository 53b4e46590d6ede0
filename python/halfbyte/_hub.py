"""Turns a model's name into a local path."""

import glob
import json
import os
import re
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from halfbyte._core import Error

Layers = Container[int] | None
OUTSIDE = -1
"""Among `Layers`, the tensors that belong to none: the embedding and the head."""

_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(/(?P<inside>.+))?")
WHOLE_FILES = ["model.safetensors", "diffusion_pytorch_model.safetensors"]
_LARGEST_JSON_BYTES = 100_000_000
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", "LICENSE*"]
_BESIDE_A_FILE = ["*config.json", "metadata.json", "tokenizer.json", "special_tokens_map.json", "chat_template.*"]
_BESIDE_A_FOLDER = [
    "fastvideo_inference.json",
    "model_index.json",
    "modular_model_index.json",
    "scheduler/*.json",
    "audio_scheduler/*.json",
    "processor/*processor_config.json",
]


def resolve(model: str | os.PathLike[str], revision: str | None = None, layers: Layers = None) -> Path:
    """The path of `model`: a folder, a file, or `owner/name[/folder or file]` on the Hugging Face Hub.

    From the Hub come the configuration, the tokenizer and the weights of that one folder, and nothing else.
    With `layers`, only the shards that hold a part of those layers do.
    """
    name = hub_name(model)
    if name is None:
        if revision is not None:
            raise Error(f"{model} is a local path, and --revision is only for Hub names")
        return Path(model).expanduser()
    with explaining_failure(model):
        return _fetch(name["repository"], name["inside"] or "", revision, layers)


def hub_name(model: str | os.PathLike[str]) -> re.Match[str] | None:
    """The `repository` of a Hub name and the path `inside` it, or None for a local path that exists."""
    path = Path(model).expanduser()
    if path.exists() and str(model):
        return None
    name = _HUB_NAME.fullmatch(model) if isinstance(model, str) else None
    if name is None or ".." in path.parts or name["repository"].endswith(".safetensors"):
        raise Error(f"{model}: no such file or folder")
    return name


@contextmanager
def explaining_failure(model: str | os.PathLike[str]) -> Iterator[None]:
    """Turns whatever the Hub client raises into an `Error`."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:  # the Hub client raises its HTTP library's errors too, and that library varies
        raise Error(f"{model}{_reason(error)}") from error


def _reason(error: BaseException) -> str:
    from huggingface_hub.errors import GatedRepoError

    cause: BaseException | None = error
    while cause is not None:  # the client wraps it in some of its calls
        if isinstance(cause, GatedRepoError):
            return (
                " is a gated repository. Accept its terms on its page at the Hugging Face Hub, then log in with "
                "`hf auth login` or set HF_TOKEN"
            )
        cause = cause.__cause__
    # The first line of an HTTP error is only its status.
    lines = [line for line in str(error).splitlines() if line and not line.startswith("Request ID")]
    return ": no such file or folder, and the Hugging Face Hub did not serve it: " + (
        "\n  ".join(lines) or type(error).__name__
    )


def download(repository: str, inside: str, patterns: list[str], revision: str | None, *, deep: bool = False) -> Path:
    """Fetches what matches in the folder `inside`, and below it if `deep`. Returns the snapshot's top folder.

    That is named after its commit, so its name as a later `revision` keeps all files from the same one.
    """
    prefix = glob.escape(inside.rstrip("/") + "/") if inside else ""
    allowed = [prefix + pattern for pattern in patterns]
    ignored = None if deep else [prefix + "*/*"]
    with _client() as hub:
        return Path(
            hub.snapshot_download(repository, revision=revision, allow_patterns=allowed, ignore_patterns=ignored)
        )


@contextmanager
def _client() -> Iterator[ModuleType]:
    """Without bars where there is no terminal. That switch is the whole process's, so it is put back."""
    import huggingface_hub
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    silences = not os.isatty(2) and not are_progress_bars_disabled()
    if silences:
        disable_progress_bars()
    try:
        yield huggingface_hub
    finally:
        if silences:
            enable_progress_bars()


def _fetch(repository: str, inside: str, revision: str | None, layers: Layers) -> Path:
    if inside.endswith(".safetensors"):
        with _client() as hub:
            file = Path(hub.hf_hub_download(repository, inside, revision=revision))
        commit = file.parents[inside.count("/")].name
        folder = inside.rpartition("/")[0]
        download(repository, folder, _BESIDE_A_FILE, commit)
        for part in (inside, folder):  # a pipeline's folder may be the file's own, or the one above
            fetch_neighbours(repository, part, commit)
        return file
    snapshot = download(repository, inside, _SMALL_FILES, revision)
    fetch_neighbours(repository, inside, snapshot.name)
    return fetch_weights(repository, inside, snapshot, lambda tensor: _is_in(layers, tensor))


def fetch_neighbours(repository: str, inside: str, commit: str) -> None:
    """The configs that a pipeline keeps beside the folder of one part, and that this part reads."""
    if inside:
        download(repository, inside.rstrip("/").rpartition("/")[0], _BESIDE_A_FOLDER, commit, deep=True)


def fetch_weights(
    repository: str, inside: str, snapshot: Path, is_wanted: Callable[[str], bool], *, deep: bool = False
) -> Path:
    """Adds a folder's weights to a snapshot that has its index. An index may be stale, so whole files go first."""
    folder = snapshot / inside
    named = weight_patterns(folder, lambda _: True)
    tries = [weight_patterns(folder, is_wanted)]
    if named != ["*.safetensors"] and not set(named) & set(WHOLE_FILES):
        tries = [WHOLE_FILES, *tries, ["*-of-*.safetensors"]]
    for patterns in tries:
        download(repository, inside, patterns, snapshot.name, deep=deep)
        if any(next(folder.glob(pattern), None) for pattern in patterns):
            break
    return folder


def _is_in(layers: Layers, tensor: str) -> bool:
    found = re.search(r"(\w+)\.(\d+)\.", tensor)
    if layers is None or found is None:
        return layers is None or OUTSIDE in layers
    return found[1] != "mtp" and int(found[2]) in layers


def weight_patterns(folder: Path, is_wanted: Callable[[str], bool]) -> list[str]:
    """The shards that an index names, since many repositories hold the same weights a second time."""
    for index in sorted(folder.glob("*.safetensors.index.json")):
        limit_json(index.stat().st_size, index)
        shards = read_index(index.read_bytes(), index)
        wanted = {shard for tensor, shard in shards.items() if is_wanted(tensor)}
        return sorted(map(glob.escape, wanted or list(shards.values())[:1]))
    return ["*.safetensors"]


def limit_json(size: int, origin: object) -> None:
    if size > _LARGEST_JSON_BYTES:
        raise Error(f"{origin} has {size:,} bytes of JSON, and the limit is {_LARGEST_JSON_BYTES:,}")


def read_index(data: bytes, origin: object) -> dict[str, str]:
    """Each tensor's shard."""
    try:
        shards: dict[str, str] = json.loads(data)["weight_map"]
        for shard in set(shards.values()):
            require_inside(shard, origin)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise Error(f"{origin} is not an index of shards: {error!r}") from error
    return shards


def require_inside(name: str, index: object) -> str:
    """Judged as text: in the Hub's cache every file is a link that leaves its folder."""
    if not name or "\0" in name or name.startswith("/") or ".." in name.split("/"):
        raise Error(f"{index} names {name!r}, which is not a path inside its folder")
    return name
