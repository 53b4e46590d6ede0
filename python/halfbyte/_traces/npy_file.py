"""Finds the array in a file that `numpy.save` wrote."""

import math
import tokenize
from pathlib import Path

from halfbyte import Error
from halfbyte._traces.members import Member, Stored


def read(path: Path) -> list[Member]:
    from numpy.lib import format as npy

    with path.open("rb") as file:
        try:
            major, _ = npy.read_magic(file)
            read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
            shape, is_column_major, dtype = read_header(file)
        except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
            raise Error(f"{path} is not a .npy file, or is damaged or truncated: {error}") from None
        start = file.tell()
    strides = [math.prod(shape[:axis] if is_column_major else shape[axis + 1 :]) for axis in range(len(shape))]
    size = math.prod(shape) * dtype.itemsize
    return [Member((), Stored(dtype.name, shape, strides, 0, str(path), start, size, dtype.str[0] == ">"))]
