"""Fuzzes the readers of .pt and .npy files with atheris: trace_files.py CORPUS [libFuzzer's flags].

An input's first byte says what the rest is: a whole file, or a pickle that is put into a sound archive, since a changed
byte would otherwise stop at the archive's checksum.
"""

import io
import pickle
import pickletools
import random
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from coverage_of import instrument

import halfbyte
from halfbyte import _traces

PICKLE, PT, NPY, NPZ = range(4)
_SUFFIXES = [".pt", ".pt", ".npy", ".npz"]
_NUMBERS = [0, 1, 2, 3, -1, 64, 2**24, 2**31, 2**62, 2**63, 2**64, 0.5, True, None, "0", ()]
_MOST_ELEMENTS_READ = 4096


def archive(pickled: bytes, compression: int = zipfile.ZIP_STORED) -> bytes:
    """With storages of 96 bytes under the keys 0 to 3."""
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", compression) as file:
        file.writestr("seed/data.pkl", pickled)
        for key in range(4):
            file.writestr(f"seed/data/{key}", bytes(range(96)))
    return data.getvalue()


def operations(value: object) -> bytes:
    """What pushes a plain value."""
    return pickletools.optimize(pickle.dumps(value, 2))[2:-1]


def tensor(shape: tuple[int, ...], strides: tuple[int, ...], storage: str = "Float") -> bytes:
    """What pushes a tensor, as `torch.save` spells it."""
    identity = b"(" + operations("storage") + f"ctorch\n{storage}Storage\n".encode()
    identity += operations("0") + operations("cpu") + operations(24) + b"tQ"
    arguments = b"".join(map(operations, [0, shape, strides, False])) + b"ccollections\nOrderedDict\n)R"
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + identity + arguments + b"tR"


def seeds() -> list[bytes]:
    table = operations("a") + tensor((2, 3), (1, 2)) + operations("rows") + operations([[1, 2], [3, 4.5]])
    parameter = b"ctorch._utils\n_rebuild_parameter\n(" + tensor((4,), (0,), "BFloat16") + b"\x88NtR"
    pickles = [b"\x80\x02}(" + table + b"u.", b"\x80\x02](" + parameter + tensor((), (), "Long") + b"e."]
    pickles.append(pickle.dumps({(1, "k"): [1], 2: {"deep": ([0.5], {3}, frozenset("a"), b"b")}}, 4))
    found = [bytes([PICKLE]) + pickled for pickled in pickles] + [bytes([PT]) + archive(pickles[0])]
    for kind, save, dtype in [(NPY, np.save, ">f4"), (NPY, np.save, "i8"), (NPZ, np.savez, "f2")]:
        data = io.BytesIO()
        save(data, np.ones((2, 3), dtype).T)
        found.append(bytes([kind]) + data.getvalue())
    return found


def read(data: bytes, scratch: Path) -> None:
    """May raise `halfbyte.Error`; any other end is a fault."""
    kind = data[0] % len(_SUFFIXES) if data else PT
    path = scratch / f"block0{_SUFFIXES[kind]}"
    path.write_bytes(archive(data[1:]) if kind == PICKLE else data[1:])
    with warnings.catch_warnings(action="ignore"):
        source = _traces.open(path)
    for stage in source.stages:
        if np.prod(stage["shape"], dtype=float) <= _MOST_ELEMENTS_READ:
            source.rows(stage["name"], 0, int(np.prod(stage["shape"][:-1])))


def _split(pickled: bytes) -> list[bytes]:
    starts = [0]
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        for _, _, start in pickletools.genops(pickled):
            starts.append(start or 0)
    return [pickled[begin:end] for begin, end in zip(starts[1:], [*starts[2:], len(pickled)], strict=False)]


def mutate(data: bytes, seed: int, scramble: Callable[[bytes], bytes]) -> bytes:
    """Changes a pickle an operation at a time, and anything else with `scramble`."""
    draw = random.Random(seed)
    steps = _split(data[1:]) if data[:1] == bytes([PICKLE]) else []
    if not steps or draw.random() < 0.2:
        return data[:1] + scramble(data[1:])
    module, _, name = draw.choice(list(_traces.pickles._ALLOWED)).rpartition(".")
    others = [operations(draw.choice(_NUMBERS)), f"c{module}\n{name}\n".encode(), draw.choice(steps), b""]
    others.append(draw.choice([op.code for op in pickletools.opcodes if op.arg is None]).encode("latin-1"))
    at = draw.randrange(len(steps))
    steps[at : at + draw.choice([0, 1, 1, 1])] = draw.choices(others, [4, 2, 2, 1, 2])
    return data[:1] + b"".join(steps)


def main() -> None:
    import atheris

    for module in (_traces, _traces.members, _traces.npy_file, _traces.pickles, _traces.pt_file, pickle, zipfile):
        instrument(module)
    for index, seed in enumerate(seeds()):
        Path(sys.argv[1], f"seed-{index}").write_bytes(seed)

    def test_one(data: bytes) -> None:
        with suppress(halfbyte.Error):
            read(data, Path(scratch))

    def mutate_one(data: bytes, max_size: int, seed: int) -> bytes:
        return mutate(data, seed, lambda part: atheris.Mutate(part, len(part) + 16))[:max_size]

    with tempfile.TemporaryDirectory() as scratch:
        atheris.Setup(sys.argv, test_one, custom_mutator=mutate_one)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
