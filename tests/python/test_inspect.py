"""`inspect`: containers as they come, and what is refused."""

import json

import numpy as np
import pytest

import checkpoint_files as files
from checkpoint_files import LAYER, f32, marker, write_tensors

INDEX = "model.safetensors.index.json"


def with_byte(sample, suffix, index, byte):
    dtype, values = sample.tensors[f".{suffix}"]
    values = values.copy()
    values[index] = byte
    return sample.having(**{suffix: (dtype, values)})


def zeros(dtype, *shape):
    return dtype, np.zeros(shape, np.uint8)


BAD_HEADERS = {
    "no block scales": (files.modelopt().having(weight_scale=None), ".weight_scale is missing"),
    "no global scale": (files.modelopt().having(weight_scale_2=None), ".weight_scale_2 is missing"),
    "no divisor": (files.compressed_tensors().having(weight_global_scale=None), ".weight_global_scale is missing"),
    "no codes": (files.modelopt().having(weight=None), ".weight is missing"),
    "no deepseek scale": (files.deepseek_mxfp4().having(scale=None), ".scale (or"),
    "no old fp8 scale": (files.old_comfy_fp8().having(scale_weight=None), ".weight_scale is missing"),
    "transposed scales": (files.modelopt().having(weight_scale=zeros("U8", 6, 40)), "[6, 40]", "needs [40, 6]"),
    "mxfp4's scales": (files.modelopt().having(weight_scale=zeros("U8", 40, 3)), "suggests MXFP4"),
    "swizzled under a config": (files.modelopt(swizzled=True), "--layout comfy"),
    "row-major under a marker": (files.nvfp4().having(comfy_quant=marker(format="nvfp4")), "--layout modelopt"),
    "wide block scales": (files.modelopt().having(weight_scale=f32(np.ones((40, 6)))), "one-byte block scales"),
    "three global scales": (files.modelopt().having(weight_scale_2=f32([1, 2, 3])), "weight_scale_2 has the shape [3]"),
    "grouped int8": (files.eight_bit("I8", 1).having(weight_scale=f32(np.ones((40, 2)))), "fits no layout"),
    "both global scales": (files.modelopt().having(weight_global_scale=f32([1])), "weight_scale_2", "both"),
    "short pre_quant_scale": (files.modelopt().having(pre_quant_scale=f32(np.ones(95))), "[95]", "needs [96]"),
    "short bias": (files.modelopt().having(bias=f32(np.ones(39))), ".bias has the shape [39]"),
    "scales on dense weights": (files.modelopt().having(weight=f32(np.ones((40, 96)))), ".weight is F32"),
    "a stray tensor": (files.modelopt().having(smoothing=f32(np.ones(96))), ".smoothing", "no use"),
    "a zero point": (files.eight_bit("I8", 1).having(weight_zero_point=f32([3])), ".weight_zero_point"),
    "a low-rank branch": (files.modelopt().having(svdquant_lora_a=f32(np.ones((2, 96)))), "SVDQuant"),
    "a rotation": (files.mxfp4().having(theta=f32(np.ones((8, 48)))), ".theta", "ParoQuant"),
    "int4": (files.compressed_tensors().having(weight_packed=("I32", np.ones((40, 12), np.int32))), "INT4"),
    "a false marker": (files.comfy().having(comfy_quant=marker(format="mxfp8")), ".comfy_quant", "contradicts"),
    "a zeroed marker": (files.comfy().having(comfy_quant=zeros("U8", 19)), ".comfy_quant", "damaged"),
    "a garbled marker": (files.comfy().having(comfy_quant=("U8", np.full(9, 200, np.uint8))), "not valid JSON"),
    "another comfy format": (files.comfy().having(comfy_quant=marker(format="awq_w4a16")), "'awq_w4a16'"),
    "an odd rotation": (
        files.convrot().having(comfy_quant=marker(format="int8_tensorwise", convrot=True, convrot_groupsize=32)),
        "power of 4",
    ),
}

BAD_VALUES = {
    "nan e4m3 scale": (with_byte(files.modelopt(), "weight_scale", (5, 2), 0xFF), "NaN at row 5, block 2"),
    "nan swizzled scale": (with_byte(files.comfy(), "weight_scale", (2, 1), 0x7F), "NaN at row 1, block 1"),
    "nan e8m0 scale": (with_byte(files.mxfp4(), "weight_scale", (39, 2), 0xFF), "NaN at row 39, block 2"),
    "nan grid scale": (with_byte(files.fp8_blocks("scale", "F8_E8M0"), "scale", (1, 2), 0xFF), ".scale is NaN"),
    "nan fp8 code": (with_byte(files.eight_bit("F8_E4M3", 1), "weight", (3, 4), 0x7F), "row 3, column 4"),
    "nan global scale": (files.modelopt(scale=np.nan), ".weight_scale_2 is NaN"),
    "negative global scale": (files.modelopt(scale=-1), ".weight_scale_2 is -1", "positive"),
    "zero multiplier": (files.modelopt(scale=0), ".weight_scale_2 is zero"),
    "zero divisor": (files.compressed_tensors().having(weight_global_scale=f32([0])), "zero", "positive"),
    "infinite divisor": (files.compressed_tensors().having(weight_global_scale=f32([np.inf])), "finite"),
    "infinite bias": (files.modelopt().having(bias=f32(np.full(40, np.inf))), ".bias is NaN or infinite"),
    "nan dense weight": (files.Sample(np.zeros(0), {".weight": f32([[1, 2], [np.nan, 4]])}), "element 2"),
    "zeroed codes": (with_byte(files.modelopt(), "weight", slice(10, 30), 0), ".weight is damaged"),
}


@pytest.mark.parametrize("name", BAD_HEADERS)
def test_a_contradiction_in_the_header_is_refused_by_tensor(command, tmp_path, name):
    sample, *words = BAD_HEADERS[name]
    outcome = command("inspect", sample.write(tmp_path))
    assert outcome.refused("model.safetensors", LAYER, *words), outcome.stderr


@pytest.mark.parametrize("name", BAD_VALUES)
def test_a_bad_value_is_found_by_verify(command, tmp_path, name):
    sample, *words = BAD_VALUES[name]
    assert command("inspect", sample.write(tmp_path)).status == 0
    outcome = command("inspect", tmp_path, "--verify")
    assert outcome.refused("model.safetensors", LAYER, *words), outcome.stderr


def test_verify_finds_a_short_run_of_zeroed_codes_anywhere_in_a_large_matrix(command, tmp_path):
    random = np.random.default_rng(0)
    codes, scales = (random.integers(8, 120, (1100, cols), np.uint8) for cols in (512, 64))
    codes.reshape(-1)[2**19 - 200 : 2**19 + 200] = 0
    sample = files.modelopt().having(weight=("U8", codes), weight_scale=("F8_E4M3", scales))
    assert command("inspect", sample.write(tmp_path), "--verify").refused(".weight is damaged")


def transforms(*locations):
    return {"config_groups": {"R": {"type": "hadamard", "apply": [{"location": place} for place in locations]}}}


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "compressed-tensors", "transform_config": transforms("weight_output", "weight_input")},
        {"quant_method": "quark", "algo_config": [{"name": "rotation", "r1": True, "r2": True}, {"name": "awq"}]},
        {"quant_method": "auto-round", "data_type": "nv_fp", "spinquant_config": {"online_r1_rotation": False}},
    ],
)
def test_rotations_that_are_folded_in_leave_the_weights_as_they_are(command, tmp_path, settings):
    sample = files.compressed_tensors().configured(**settings)
    assert np.allclose(files.weight_of(command, sample.write(tmp_path / "model"), sample), sample.weight, 1e-6, 0)


@pytest.mark.parametrize(
    ("settings", "word"),
    [
        ({"quant_method": "nvfp4"}, "'nvfp4'"),
        ({"quant_method": "paroquant"}, "ParoQuant"),
        ({"bits": 4, "group_size": 64}, "no quant_method"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "INT4"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_SVD"}, "NVFP4_SVD"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "W4A8_AWQ"}}}, "W4A8_AWQ"),
        ({"quant_method": "compressed-tensors", "format": "pack-quantized"}, "INT4"),
        ({"quant_method": "compressed-tensors", "transform_config": transforms("input", "weight_input")}, "run time"),
        ({"quant_method": "compressed-tensors", "transform_config": transforms("q_attn")}, "transform_config"),
        ({"quant_method": "quark", "algo_config": [{"name": "rotation", "r4": True}]}, "run time"),
        ({"quant_method": "quark", "algo_config": [{"name": "rotation", "online_r1_rotation": True}]}, "run time"),
        ({"quant_method": "auto-round", "bits": 4}, "'int'"),
        ({"quant_method": "auto-round", "data_type": "mx_int"}, "'mx_int'"),
        ({"quant_method": "auto-round", "data_type": "nv_fp", "extra_config": {"a": {"data_type": "nvfp4_v2"}}}, "v2"),
        ({"quant_method": "auto-round", "data_type": "mx_fp", "rotation_config": {"block_size": 32}}, "run time"),
        ({"quant_method": "auto-round", "data_type": "mx_fp", "spinquant_config": {"r1": True}}, "run time"),
        ({"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "mx"}}}, "'mx'"),
        ({"quant_method": "quark", "layer_quant_config": {"*": {"weight": [{"dtype": "fp6_e2m3"}]}}}, "FP6"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "weight_block_size"),
    ],
)
def test_an_unsupported_scheme_is_refused_by_name(command, tmp_path, settings, word):
    assert command("inspect", files.nvfp4().configured(**settings).write(tmp_path)).refused("config.json", word)


def header(text, data=b""):
    return len(text).to_bytes(8, "little") + text.encode() + data


def entries(data_bytes, **tensors):
    described = {name: dict(zip(["dtype", "shape", "data_offsets"], x, strict=True)) for name, x in tensors.items()}
    return header(json.dumps(described), bytes(data_bytes))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (b"\x10\0\0", "truncated"),
        (header('{"a": {}}')[:-2], "has 15 bytes, but its header alone needs 17"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\n<!DOCTYPE html><html></html>", "HTML"),
        (b"GGUF\3\0\0\0" + bytes(32), "GGUF"),
        (b"PK\3\4" + bytes(32), "torch.save"),
        (bytes(4096), "zero bytes"),
        (b"some other kind of file", "not a safetensors file"),
        (header("{}"), "no tensors"),
        (header('{"a": 1'), "not valid JSON"),
        (header('{"a": {}, "a": {}}'), "duplicate"),
        (entries(7, a=("F32", [2], [0, 8])), "has 76 bytes, but its header needs 77"),
        (entries(8, a=("F32", [3], [0, 8])), "needs 12 bytes"),
        (entries(8, a=("F3", [2], [0, 8])), "'F3'"),
        (entries(8, a=("U8", [2**32, 2**32], [0, 0])), "impossible"),
        (entries(8, a=("U8", [-8], [0, 8])), "impossible"),
        (entries(8, a=("U8", [8], [8, 0])), "impossible"),
        (entries(8, a=("U8", [6], [0, 6]), b=("U8", [4], [4, 8])), "overlap"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_called_what_it_is(command, tmp_path, content, words):
    (tmp_path / "weights.safetensors").write_bytes(content)
    outcome = command("inspect", tmp_path / "weights.safetensors")
    assert outcome.refused("weights.safetensors", words), outcome.stderr


def test_odd_but_legal_files_are_read(command, tmp_path):
    odd = {"none": ("F32", [0, 3], [3, 3]), "flag": ("BOOL", [], [0, 1]), "wide": ("U64", [1], [1, 9])}
    (tmp_path / "odd.safetensors").write_bytes(entries(20, **odd))
    assert command("inspect", tmp_path, "--verify", "--json").json()["tensors"] == 3


@pytest.fixture
def sharded(tmp_path):
    """A layer whose three tensors lie in three shards."""
    folder = files.modelopt().write(tmp_path / "snapshot")
    weight_map = {}
    for number, (name, tensor) in enumerate(files.read_tensors(folder).items()):
        weight_map[name] = f"part-{number}.safetensors"
        write_tensors(folder / weight_map[name], {name: tensor})
    (folder / "model.safetensors").rename(folder / "whole.safetensors")
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": 1}, "weight_map": weight_map}))
    return folder


def test_an_index_selects_the_shards_and_without_one_duplicates_are_refused(command, sharded):
    assert command("inspect", sharded, "--verify", "--json").json()["files"] == 3
    (sharded / INDEX).unlink()
    assert command("inspect", sharded).refused("duplicate", "whole.safetensors", "part-0.safetensors")
    (sharded / "whole.safetensors").rename(sharded / "._part-0.safetensors")
    assert command("inspect", sharded, "--json").json()["files"] == 3


def test_a_hub_cache_of_links_is_read_by_the_names_of_the_links(command, sharded, tmp_path):
    (tmp_path / "blobs").mkdir()
    for path in list(sharded.iterdir()):
        path.rename(tmp_path / "blobs" / path.name.encode().hex())
        path.symlink_to(f"../blobs/{path.name.encode().hex()}")
    for model in (sharded, sharded / "whole.safetensors"):
        assert "config.json" in command("inspect", model, "--verify", "--json").json()["evidence"][0]
    (sharded / "part-1.safetensors").resolve().unlink()
    assert command("inspect", sharded).refused("part-1.safetensors is missing")


@pytest.mark.parametrize(
    ("shard", "words"),
    [
        ("absent.safetensors", "absent.safetensors is missing"),
        ("part-0.safetensors", "extra.weight is missing"),
        ("../snapshot/part-0.safetensors", "not a path inside"),
    ],
)
def test_an_index_that_promises_too_much_is_refused(command, sharded, shard, words):
    index = json.loads((sharded / INDEX).read_text())
    index["weight_map"]["extra.weight"] = shard
    (sharded / INDEX).write_text(json.dumps(index))
    assert command("inspect", sharded, "--verify").refused(INDEX, words)
    assert shard == "absent.safetensors" or command("inspect", sharded).refused(INDEX, words)


def test_a_folder_that_lacks_shards_is_described_as_far_as_its_blocks_are_whole(command, sharded):
    whole = command("inspect", sharded, "--json").json()
    index = json.loads((sharded / INDEX).read_text())
    index["weight_map"]["model.layers.9.mlp.up_proj.weight"] = "absent.safetensors"
    (sharded / INDEX).write_text(json.dumps(index))
    part = command("inspect", sharded, "--json").json()
    assert part["layers"] == whole["layers"]
    assert "absent.safetensors is missing" in part["notes"][0]
    (sharded / "part-1.safetensors").unlink()
    assert command("inspect", sharded).refused("part-1.safetensors is missing")


@pytest.mark.parametrize(
    ("name", "words"), [("model.gguf", "GGUF"), ("pytorch_model.bin", "pickled"), ("a", "no .saf")]
)
def test_a_folder_without_weights_says_what_it_has(command, tmp_path, name, words):
    (tmp_path / name).touch()
    assert command("inspect", tmp_path).refused(words)


def test_verify_notes_what_is_only_suspicious(command, tmp_path):
    sample = files.modelopt().having(input_scale=f32(0))
    sample.extra = {"embed.weight": f32(np.zeros((64, 64)))}
    zeroed, unset = command("inspect", sample.write(tmp_path), "--verify", "--json").json()["notes"]
    assert "embed.weight" in zeroed
    assert f"{LAYER}.input_scale" in unset


def test_the_table_joins_layers_that_differ_only_in_number(command, tmp_path):
    sample = files.modelopt().having(bias=f32(np.ones(40)))
    sample.extra = {LAYER.replace("0", "1") + suffix: tensor for suffix, tensor in sample.tensors.items()}
    lines = [line.split() for line in command("inspect", sample.write(tmp_path)).stdout.splitlines()]
    assert ["model.layers.*.mlp.down_proj", "2", "nvfp4", "40", "x", "96", "bias"] in lines
    assert ["dialect", "modelopt"] in lines
