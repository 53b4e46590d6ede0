"""Finds the array in a file that `numpy.save` wrote."""

import io
import math
from pathlib import Path

from halfbyte import Error
from halfbyte._traces.members import Member, Stored

_LARGEST_HEADER_BYTES = 10_000


def read(path: Path) -> list[Member]:
    from numpy.lib import format as npy

    # NumPy would make room for whatever length the header claims, and refuse it only then.
    with path.open("rb") as file:
        head = io.BytesIO(file.read(_LARGEST_HEADER_BYTES))
    try:
        major, _ = npy.read_magic(head)
        read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, is_column_major, dtype = read_header(head)
    except Exception as error:  # the header is Python source, and its parsers promise no particular type
        raise Error(f"{path} is not a .npy file, or is damaged or truncated: {error}") from None
    start = head.tell()
    strides = [math.prod(shape[:axis] if is_column_major else shape[axis + 1 :]) for axis in range(len(shape))]
    size = math.prod(shape) * dtype.itemsize
    return [Member((), Stored(dtype.name, shape, strides, 0, str(path), start, size, dtype.str[0] == ">"))]
