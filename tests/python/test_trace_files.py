"""Traces as torch.save and numpy.save write them, read without either, and the files that must be refused."""

import collections
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from safetensors.numpy import save_file

import halfbyte
from halfbyte import _traces

FLOATS = ["float32", "float64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"]
INTEGERS = ["int64", "int32", "int16", "int8", "uint8", "bool"]


def names(source):
    return [stage["name"] for stage in source.stages]


def read(source, name):
    shape = next(stage["shape"] for stage in source.stages if stage["name"] == name)
    return source.rows(name, 0, int(np.prod(shape[:-1] if len(shape) > 1 else shape))).reshape(shape)


def refusal(path):
    with pytest.raises(halfbyte.Error) as caught:
        _traces.open(path)
    assert path.name in str(caught.value)
    return str(caught.value)


def rewrite(path, edit=lambda name, data: data, compression=zipfile.ZIP_STORED):
    """Writes the archive again, with each entry as `edit` returns it, or without it for None."""
    with zipfile.ZipFile(path) as archive:
        entries = {name: edit(name.partition("/")[2], archive.read(name)) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in entries.items():
            if data is not None:
                archive.writestr(name, data)
    return path


@pytest.fixture
def saved(torch, tmp_path):
    def save(value, name="stages.pt", **options):
        torch.save(value, tmp_path / name, **options)
        return tmp_path / name

    return save


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_views_of_one_storage_read_as_torch_reads_them(torch, saved, dtype):
    base = (torch.rand(6, 10, 8, generator=torch.Generator().manual_seed(0)) * 100).to(getattr(torch, dtype))
    views = {
        "whole": base,
        "half": base.chunk(2, -1)[1],
        "transposed": base[2].T,
        "permuted": base.permute(2, 0, 1),
        "stepped": base[1::2, 3:, ::3],
        "repeated_rows": base[1, 2].expand(5, 8),
        "repeated_columns": base[1, :, 3:4].expand(10, 7),
        "column": base[3, :, 5],
        "scalar": base[5, 9, 7],
        "empty": base[:0],
    }
    source = _traces.open(saved(views))
    assert names(source) == list(views)
    for name, view in views.items():
        np.testing.assert_array_equal(read(source, name), view.float().numpy(), name, strict=True)
    np.testing.assert_array_equal(source.rows("permuted", 5, 14), views["permuted"].float().flatten(0, 1)[5:14])


@pytest.mark.parametrize("protocol", [2, 4])
def test_tensors_are_found_in_containers_among_harmless_values(torch, saved, protocol):
    layer = torch.nn.Linear(3, 2)
    marked = torch.ones(2)
    marked.note = "an attribute"
    harmless = [None, "text", b"bytes", 3, {1}, slice(2), torch.device("cuda:0"), torch.bfloat16]
    root = collections.OrderedDict(state=layer.state_dict(), more=(layer.bias, {7: marked}), other=harmless)
    source = _traces.open(saved(root | {"size": torch.Size([4, 5])}, pickle_protocol=protocol))
    assert names(source) == ["state.weight", "state.bias", "more.0", "more.1.7", "size"]
    np.testing.assert_array_equal(source.tensor("state.weight"), layer.weight.detach())
    np.testing.assert_array_equal(source.tensor("more.0"), layer.bias.detach())


def test_capture_folder_has_our_names_in_execution_order(torch, saved, tmp_path):
    positions = torch.tensor([[1 + 2.0**-40, 2, 3]], dtype=torch.float64)
    segments = [(0, 2**40 + 1, 1), (5, 9, 0)]
    saved({"hidden": torch.ones(1, 4), "position_ids": positions, "timesteps": [0.1], "segments": segments}, "input.pt")
    for stem in ["block10_norm1", "block2_mlp_fc2", "block2_mlp_activated", "block2_mlp_fc1", "blocks.2.out"]:
        saved(torch.ones(1, 4), f"{stem}.pt")
    saved({"norm2": torch.ones(1, 4)}, "block2_norm2.pt")
    saved({"mlp_fc1": torch.ones(1, 4), "attention": torch.ones(1, 4)}, "block3.pt")
    np.save(tmp_path / "velocity.video.npy", np.ones(3))
    (tmp_path / "._input.pt").write_text("a file manager's leavings")
    source = _traces.open(tmp_path)
    assert names(source) == [
        *["position_ids", "timesteps", "segments", "hidden"],
        *[f"blocks.2.{stage}" for stage in ("norm2", "fc1", "activated", "fc2", "out")],
        *["blocks.3.attention", "blocks.3.fc1", "blocks.10.norm1", "velocity.video"],
    ]
    np.testing.assert_array_equal(source.tensor("position_ids"), positions.numpy(), strict=True)
    np.testing.assert_array_equal(source.tensor("segments"), np.array(segments), strict=True)


def test_two_lone_tensors_have_one_name(torch, saved, tmp_path):
    np.save(tmp_path / "theirs.npy", np.ones(3))
    assert names(_traces.open(saved(torch.ones(3), "ours.pt"))) == names(_traces.open(tmp_path / "theirs.npy"))


def test_gpu_labels_and_zip64_make_no_difference(torch, saved, monkeypatch):
    values = torch.arange(600.0).view(20, 30).bfloat16()
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
    path = saved(values[3:].T)
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 1)
    assert all(mark in rewrite(path).read_bytes() for mark in (b"cuda:0", b"PK\6\6"))
    np.testing.assert_array_equal(read(_traces.open(path), "tensor"), values[3:].T.float())


def test_big_endian_archive_is_turned_round(torch, saved):
    changes = {"byteorder": b"big", "data/0": np.arange(5, dtype=">f4").tobytes()}
    path = rewrite(saved(torch.zeros(5)), changes.get)
    np.testing.assert_array_equal(_traces.open(path).tensor("tensor"), np.arange(5))


@pytest.mark.parametrize("dtype", ["<f4", ">f4", "<f2", ">f8", "<i8", "u1", "?"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_npy_reads_as_numpy_reads_it(tmp_path, dtype, order):
    values = np.arange(60).reshape(3, 4, 5).astype(dtype, order=order)
    np.save(tmp_path / "layer3_out.npy", values)
    np.testing.assert_array_equal(read(_traces.open(tmp_path), "layers.3.out"), values)


def test_recorded_order_comes_before_the_order_of_names(tmp_path):
    stages = {name: np.ones(1, np.float32) for name in ["logits", "layers.0.out", "layers.0.qkv", "embedded"]}
    save_file(stages, tmp_path / "trace.safetensors", {"order": '["logits", "absent"]'})
    assert names(_traces.open(tmp_path / "trace.safetensors")) == ["logits", "embedded", "layers.0.qkv", "layers.0.out"]


class Marks:
    """Unpickling this would make a file."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize("protocol", [2, 4])
def test_name_off_the_allow_list_is_named_and_never_run(torch, saved, tmp_path, protocol):
    marker = tmp_path / "marker"
    message = refusal(saved({"x": torch.ones(1), "y": Marks(marker)}, pickle_protocol=protocol))
    assert "io.open" in message
    assert "allow-list" in message
    assert not marker.exists()
    pickle.loads(pickle.dumps(Marks(marker))).close()
    assert marker.exists()


def test_pickle_cannot_alter_a_stand_in(torch, saved):
    sets_attribute = b"\x80\x02ctorch\nSize\nN}X\x08\x00\x00\x00functionNs\x86b."
    path = rewrite(saved(torch.ones(1)), {"data.pkl": sets_attribute}.get)
    assert "damaged" in refusal(path)
    assert names(_traces.open(saved({"size": torch.Size([2])}))) == ["size"]


def test_bad_archives_are_refused_with_their_cause(torch, saved, tmp_path):
    ones = torch.ones(4, 4)
    loop = []
    loop.append(loop)
    assert "missing" in refusal(tmp_path / "absent.pt")
    assert "no .pt or .npy" in refusal(tmp_path)
    assert "before torch 1.6" in refusal(saved(ones, _use_new_zipfile_serialization=False))
    assert "compressed" in refusal(rewrite(saved(ones), compression=zipfile.ZIP_DEFLATED))
    assert "'data/0' is missing" in refusal(rewrite(saved(ones), {"data/0": None}.get))
    assert "outside its storage of 15" in refusal(rewrite(saved(ones), {"data/0": bytes(60)}.get))
    assert "complex64, which is not supported" in refusal(saved(ones.cfloat()))
    assert "negated" in refusal(saved(ones._neg_view()))
    assert "no tensor" in refusal(saved({"note": "text"}))
    assert "deep" in refusal(saved(loop))
    path = saved(ones)
    for contents, cause in [(path.read_bytes()[:-40], "truncated"), (b"", "empty"), (b"<html>", "not a ZIP")]:
        path.write_bytes(contents)
        assert cause in refusal(path)


def test_bad_npy_files_and_repeated_stages_are_refused(tmp_path):
    path = tmp_path / "block0_fc1.npy"
    np.save(path, np.array([Marks(tmp_path / "marker")]))
    assert "object, which is not supported" in refusal(path)
    assert not (tmp_path / "marker").exists()
    np.save(path, np.ones(9))
    np.save(tmp_path / "block0_mlp_fc1.npy", np.ones(9))
    assert "blocks.0.fc1 twice" in refusal(tmp_path)
    for length in (150, 40, 3):
        path.write_bytes(path.read_bytes()[:length])
        assert "truncated" in refusal(path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["archive", "pickle", "npy"])
def test_a_damaged_byte_is_read_or_refused_and_never_a_crash(torch, saved, tmp_path, kind):
    path = saved({"x": torch.ones(4, 6).T[1:], "segments": [(0, 1, 2)]})
    if kind == "npy":
        np.save(path := tmp_path / "x.npy", np.ones((4, 6), np.float32))
    whole = path.read_bytes()
    random = np.random.default_rng(0)

    def damaged(data):
        data = bytearray(data)
        data[random.integers(len(data))] = random.integers(256)
        return data

    refused = 0
    for _ in range(400):
        path.write_bytes(whole if kind == "pickle" else damaged(whole))
        if kind == "pickle":
            rewrite(path, lambda name, data: damaged(data) if name == "data.pkl" else data)
        try:
            source = _traces.open(path)
            for name in names(source):
                source.tensor(name)
        except halfbyte.Error:
            refused += 1
    assert 0 < refused < 400


READS_IN_PIECES = """
import re, sys
from halfbyte import _traces
def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
source = _traces.open(sys.argv[1])
source.rows("small", 0, 1)
before = peak()
total = sum(float(source.rows("large", row, row + 1024).sum()) for row in range(0, 8192, 1024))
print(total, peak() - before, "torch" in sys.modules)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")
@pytest.mark.parametrize("is_transposed", [False, True])
def test_reading_needs_neither_torch_nor_the_memory_of_a_stage(torch, saved, tmp_path, is_transposed):
    saved(torch.ones(1), "small.pt")
    large = np.lib.format.open_memmap(tmp_path / "large.npy", "w+", np.float64, (8192, 4096), is_transposed)
    large[[0, 5000, 8191], [4095, 2500, 0]] = 1, 2, 4
    large.flush()
    run = subprocess.run([sys.executable, "-c", READS_IN_PIECES, tmp_path], capture_output=True, text=True, check=True)
    total, grown, has_torch = run.stdout.split()
    assert (total, has_torch) == ("7.0", "False")
    # 48 MiB for 1024 rows, stored and as f32, and a window of 32 MiB on the file, of the stage's 256 MiB.
    assert int(grown) <= 100 * 2**20
