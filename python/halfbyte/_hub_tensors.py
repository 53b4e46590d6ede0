"""A few tensors of a Hub model, fetched by their byte ranges and not with their shards."""

import json
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from halfbyte import _hub
from halfbyte._core import Error

_LENGTH_BYTES = 8
_MOST_HEADER_BYTES = 100_000_000
_USUAL_HEADER_BYTES = 65_536
_DOWNLOADS = 8


@contextmanager
def some_tensors(model: str, is_wanted: Callable[[str], bool]) -> Iterator[Path]:
    """The path of `model` if it is local, and else a temporary folder with its config and the wanted tensors."""
    name = _hub.hub_name(model)
    if name is None:
        yield Path(model).expanduser()
        return
    with tempfile.TemporaryDirectory(prefix=name["repository"].replace("/", "--") + "-") as folder:
        with _hub.explaining_failure(model):
            _fetch(model.rstrip("/"), is_wanted, Path(folder))
        yield Path(folder)


def _fetch(model: str, is_wanted: Callable[[str], bool], folder: Path) -> None:
    from huggingface_hub import HfFileSystem

    hub: Any = HfFileSystem()
    paths = [model] if model.endswith(".safetensors") else sorted(hub.ls(model, detail=False))
    shards = [path for path in paths if path.endswith(".safetensors")]
    if index := next((path for path in paths if path.endswith(".safetensors.index.json")), None):
        places = _hub.read_index(hub.cat_file(index), index)
        shards = sorted({f"{model}/{shard}" for tensor, shard in places.items() if is_wanted(tensor)})
    if f"{model}/config.json" in paths:
        (folder / "config.json").write_bytes(hub.cat_file(f"{model}/config.json"))
    copies = [_copy_shard(hub, shard, is_wanted, folder / f"{i}.safetensors") for i, shard in enumerate(shards)]
    if not any(copies):
        raise Error(f"{model} holds none of the tensors that are needed from it")


def copy_hollow(shard: str, size: int, target: Path) -> None:
    """Writes a sparse file of `size` bytes with what opening `shard` reads: its header, markers and latent statistics.

    Hundreds of ComfyUI's markers would take as many requests, so one stands for all of its length and weight type.
    A damaged file gives a damaged copy.
    """
    from huggingface_hub import HfFileSystem

    hub = HfFileSystem()
    with target.open("wb") as file:
        file.truncate(size)
        opening = _read(hub, shard, 0, min(size, _USUAL_HEADER_BYTES))
        start = _LENGTH_BYTES + int.from_bytes(opening[:_LENGTH_BYTES], "little")
        if len(opening) < start <= min(size, _MOST_HEADER_BYTES):
            opening += _read(hub, shard, len(opening), start)
        file.write(opening)
        fetched: dict[object, bytes] = {}
        for kind, begin, end in _small_tensors(opening[_LENGTH_BYTES:start]):
            if 0 <= begin < end <= min(size - start, begin + _USUAL_HEADER_BYTES):
                if kind not in fetched:
                    fetched[kind] = _read(hub, shard, start + begin, start + end)
                file.seek(start + begin)
                file.write(fetched[kind])


def _small_tensors(text: bytes) -> list[tuple[object, int, int]]:
    try:
        header = json.loads(text)
        found: list[tuple[object, int, int]] = []
        for name, entry in header.items():
            layer, _, last = name.rpartition(".")
            if last in ("comfy_quant", "latents_mean", "latents_std"):
                begin, end = map(int, entry["data_offsets"])
                found.append(((last, end - begin, str(header.get(f"{layer}.weight", {}).get("dtype"))), begin, end))
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        return []  # opening the copy names the fault
    return found


def _read(hub: Any, shard: str, begin: int, end: int) -> bytes:
    # Without a cache, so that nothing is read ahead.
    with hub.open(shard, "rb", cache_type="none") as file:
        file.seek(begin)
        data: bytes = file.read(end - begin)
    if len(data) != end - begin:
        raise Error(f"{shard} ends before byte {end}, so it is damaged")
    return data


def _copy_shard(hub: Any, shard: str, is_wanted: Callable[[str], bool], target: Path) -> bool:
    """False if it has no wanted tensor. Tensors that lie side by side come in one request."""
    start = _LENGTH_BYTES + int.from_bytes(_read(hub, shard, 0, _LENGTH_BYTES), "little")
    if start > _MOST_HEADER_BYTES:
        raise Error(f"{shard} is no safetensors file: its header would have {start} bytes")
    header = {
        name: entry for name, entry in json.loads(_read(hub, shard, _LENGTH_BYTES, start)).items() if is_wanted(name)
    }
    runs: list[list[int]] = []
    size = 0
    for entry in sorted(header.values(), key=lambda entry: entry["data_offsets"]):
        begin, end = entry["data_offsets"]
        if not runs or runs[-1][1] != start + begin:
            runs.append([start + begin, 0])
        runs[-1][1] = start + end
        entry["data_offsets"] = [size, size := size + end - begin]
    if not runs:
        return False
    text = json.dumps(header).encode()
    with target.open("wb") as file, ThreadPoolExecutor(_DOWNLOADS) as pool:
        file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        file.writelines(pool.map(lambda run: _read(hub, shard, *run), runs))
    return True
