"""Finds the tensors in a file that `torch.save` wrote: a ZIP archive of a pickle and of uncompressed storages."""

import itertools
import struct
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from halfbyte import Error
from halfbyte._traces import pickles
from halfbyte._traces.members import Member, Stored

_ZIP_MAGIC = b"PK\3\4"
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # the magic, and the lengths of the name and the extra field that follow
_OLD_FORMAT_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
# A pickle can refer to a list many times, or from within itself.
_MOST_VALUES = 2_000_000
_DEEPEST = 32
_LARGEST_PICKLE_BYTES = 32_000_000
_LONGEST_NAME = 1024
_MOST_STAGES = 100_000


def read(path: Path) -> list[Member]:
    with path.open("rb") as file:
        _require_zip(path, file.read(32))
        try:
            with zipfile.ZipFile(file) as archive:
                return _Archive(path, file, archive).members()
        except Error as error:
            raise Error(f"{path}: {error}") from None
        except (
            zipfile.BadZipFile,
            EOFError,
            OSError,
            ValueError,
            OverflowError,
            NotImplementedError,
            struct.error,
        ) as error:
            raise Error(f"{path} is truncated or damaged: its ZIP archive cannot be read ({error})") from None


def _require_zip(path: Path, start: bytes) -> None:
    if not start:
        raise Error(f"{path} is empty")
    if start.startswith(b"version https://git-lfs"):
        raise Error(f"{path} is a Git LFS pointer; run `git lfs pull`")
    if _OLD_FORMAT_MAGIC in start:
        raise Error(f"{path} has the format from before torch 1.6, which is not ZIP; save it again with a newer torch")
    if not start.startswith(_ZIP_MAGIC):
        raise Error(f"{path} is not a ZIP archive, so torch.save did not write it")


class _Archive:
    def __init__(self, path: Path, file: BinaryIO, archive: zipfile.ZipFile) -> None:
        self._path, self._file, self._archive = path, file, archive
        # All entries lie in one folder, named for the file as it was first saved.
        self._entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        self._big_endian = "byteorder" in self._entries and self._read("byteorder") == b"big"
        self._values_left = _MOST_VALUES

    def members(self) -> list[Member]:
        members = list(itertools.islice(self._walk(pickles.load(self._read("data.pkl")), ()), _MOST_STAGES + 1))
        if len(members) > _MOST_STAGES:
            raise Error(f"it holds more tensors than the limit of {_MOST_STAGES:,}")
        return members

    def _read(self, name: str) -> bytes:
        entry = self._entry(name)
        if (size := max(entry.file_size, entry.compress_size)) > _LARGEST_PICKLE_BYTES:
            raise Error(f"the entry {name!a} has {size:,} bytes, and the limit is {_LARGEST_PICKLE_BYTES:,}")
        return self._archive.read(entry)

    def _entry(self, name: str) -> zipfile.ZipInfo:
        entry = self._entries.get(name)
        if entry is None:
            raise Error(f"the entry {name!a} is missing, so it is damaged or torch.save did not write it")
        if entry.compress_type != zipfile.ZIP_STORED or entry.flag_bits & 1:
            raise Error(f"the entry {name!a} is compressed or encrypted; use the file as torch.save wrote it")
        return entry

    def _walk(self, value: object, keys: tuple[str, ...]) -> Iterator[Member]:
        self._spend(1, keys)
        if isinstance(value, pickles.View):
            yield Member(keys, self._locate(value))
        elif isinstance(value, dict):
            for index, (key, inner) in enumerate(value.items()):
                is_plain = isinstance(key, str) or _is_number(key)
                yield from self._walk(inner, (*keys, str(key if is_plain else index)))
        elif isinstance(value, list | tuple) and value:
            if (table := self._table(value, keys)) is not None:
                yield Member(keys, table)
                return
            for index, inner in enumerate(value):
                yield from self._walk(inner, (*keys, str(index)))

    def _spend(self, values: int, keys: tuple[str, ...]) -> None:
        self._values_left -= values
        if self._values_left < 0 or len(keys) > _DEEPEST:
            raise Error(f"its pickle holds more than {_MOST_VALUES:,} values, or nests them more than {_DEEPEST} deep")
        if sum(map(len, keys)) > _LONGEST_NAME:
            raise Error(f"the keys that lead to a value pass the limit of {_LONGEST_NAME} characters")

    def _table(self, values: Sequence[Any], keys: tuple[str, ...]) -> Any:
        """An i64 or f64 array, if `values` is a list of numbers, or of equally long lists of numbers."""
        import numpy as np

        self._spend(len(values), keys)
        is_matrix = all(isinstance(row, list | tuple) and len(row) == len(values[0]) > 0 for row in values)
        rows = values if is_matrix else [values]
        self._spend(len(rows) * len(rows[0]) - len(values), keys)
        return np.array(values) + np.int64(0) if all(_is_number(cell) for row in rows for cell in row) else None

    def _locate(self, view: pickles.View) -> Stored:
        entry = self._entry(f"data/{view.key}")
        # Only the local header says where the data starts, and only the central directory how long it is.
        self._file.seek(entry.header_offset)
        magic, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(self._file.read(_LOCAL_HEADER.size))
        if magic != _ZIP_MAGIC:
            raise zipfile.BadZipFile(f"the entry {entry.filename!a} has no header")
        start = self._file.tell() + name_bytes + extra_bytes
        layout = (view.dtype, view.shape, view.strides, view.first_element)
        return Stored(*layout, str(self._path), start, entry.file_size, self._big_endian)


def _is_number(value: object) -> bool:
    return isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**63)
