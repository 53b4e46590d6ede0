"""Opens traces: a safetensors file, or .pt and .npy files. Python finds where each tensor lies, and C++ reads it."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from halfbyte import Error, _core
from halfbyte._traces import npy_file, pt_file
from halfbyte._traces.members import Member, place_of

_READERS = {".pt": pt_file.read, ".pth": pt_file.read, ".npy": npy_file.read}
_CAPTURE_NAME = re.compile(r"(block|layer)s?[._]?([0-9]{1,9})(?:[._](?:mlp[._](?=fc1|fc2|activated))?(.+))?")
_INPUTS = "input"
_UNNAMED = "tensor"


def open(path: str | os.PathLike[str]) -> _core.TraceSource:
    """The stages in a file or a folder. Only headers are read."""
    path = Path(path)
    if path.is_dir():
        places = [place for file in _files_in(path) for place in _places(file, is_alone=False)]
    elif path.suffix in _READERS:
        places = list(_places(path, is_alone=True))
    else:
        return _core.TraceSource.of_safetensors(str(path))
    if not places:
        raise Error(f"{path} holds no tensor")
    # A dict that hooks filled is in execution order. A folder's order can only be told from the names.
    metadata = {} if path.is_dir() else {"order": json.dumps([name for name, _ in places])}
    return _core.TraceSource.of_places(str(path), [place for _, place in places], metadata)


def stage_name(name: str) -> str:
    """Our name for a capture: "block0_mlp_fc1" is "blocks.0.fc1". Other names stay as they are."""
    match = _CAPTURE_NAME.fullmatch(name)
    if not match:
        return name
    kind, index, stage = match.groups()
    return f"{kind}s.{int(index)}" + (f".{stage}" if stage else "")


def _files_in(folder: Path) -> list[Path]:
    files = sorted(file for file in folder.iterdir() if file.suffix in _READERS and not file.name.startswith("."))
    if not files:
        raise Error(f"{folder} holds no .pt or .npy file; a trace is a folder of those, or one safetensors file")
    return files


def _places(file: Path, *, is_alone: bool) -> Iterator[tuple[str, _core.StagePlace]]:
    if _printable(str(file)) != str(file):
        raise Error(f"the file name {str(file)!a} is not UTF-8")
    if not file.is_file():
        raise Error(f"{file} is not an ordinary file" if file.exists() else f"{file} is missing")
    members = _READERS[file.suffix](file)
    for member in members:
        name = _printable(stage_name(_member_name(file.stem, member, is_alone=is_alone, is_only=len(members) == 1)))
        where = f"{file}: {'.'.join(member.keys)}" if member.keys else str(file)
        yield name, place_of(member, name, _printable(where))


def _member_name(stem: str, member: Member, *, is_alone: bool, is_only: bool) -> str:
    match = _CAPTURE_NAME.fullmatch(stem)
    if match and match[3] and is_only:
        return stem
    # Two lone files have different names and must still be compared, so theirs do not count.
    if (is_alone and not match) or (stem == _INPUTS and member.keys):
        return ".".join(member.keys) or _UNNAMED
    return ".".join([stem, *member.keys])


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
