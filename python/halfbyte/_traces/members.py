"""What the readers find in a file."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from halfbyte import Error, _core

# The safetensors word for each type that can be read, by its name in PyTorch and NumPy.
FILE_TYPES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
    "float4_e2m1fn_x2": "U8",
    "int64": "I64",
    "int32": "I32",
    "int16": "I16",
    "int8": "I8",
    "uint8": "U8",
    "bool": "BOOL",
}


@dataclass(frozen=True)
class Stored:
    """A tensor that lies in a file. Strides and `first_element` count elements."""

    dtype: str
    shape: Sequence[int]
    strides: Sequence[int]
    first_element: int
    file: str
    storage_offset: int
    storage_bytes: int
    big_endian: bool


@dataclass(frozen=True)
class Member:
    keys: tuple[str, ...]  # the way to it through dicts and lists
    value: Any  # `Stored`, or a NumPy array of numbers that the file spells out


def place_of(member: Member, name: str, where: str) -> _core.StagePlace:
    stored = member.value
    if not isinstance(stored, Stored):
        return _core.StagePlace.in_memory(name, where, stored)
    numbers = [*stored.shape, *stored.strides, stored.first_element, stored.storage_offset, stored.storage_bytes]
    if not all(type(number) is int and 0 <= number < 2**63 for number in numbers):
        raise Error(f"{where} is damaged: its shape, strides or offset are impossible")
    return _core.StagePlace.in_file(
        name,
        where,
        type=FILE_TYPES.get(stored.dtype, stored.dtype),
        shape=stored.shape,
        strides=stored.strides,
        first_element=stored.first_element,
        file=stored.file,
        storage_offset=stored.storage_offset,
        storage_bytes=stored.storage_bytes,
        big_endian=stored.big_endian,
    )
