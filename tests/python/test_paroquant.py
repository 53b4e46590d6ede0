"""ParoQuant checkpoints: reading, refusing, making and checking them. The oracle is NumPy in float64."""

import io
import json
import shutil
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import load_file

import checkpoint_files as files
import halfbyte
import tiny_language as tiny
from checkpoint_files import LAYER
from tiny_language import relative_error

ROTATION = ("pairs", "theta", "channel_scales")
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}


def draw_rotation(cols: int, krot: int = 8, seed: int = 0) -> dict[str, tuple[str, np.ndarray]]:
    random = np.random.default_rng(seed)
    pairs = random.permuted(np.tile(np.arange(128, dtype=np.int16), (krot * cols // 128, 1)), axis=1)
    return {
        "pairs": ("I16", pairs.reshape(krot, cols)),
        "theta": ("F16", random.normal(0, 2.5, (krot, cols // 2)).astype(np.float16)),
        "channel_scales": ("F16", random.uniform(0.7, 1.4, (1, cols)).astype(np.float16)),
    }


def rotate(x: np.ndarray, rotation: dict[str, tuple[str, np.ndarray]]) -> np.ndarray:
    pairs, theta, scales = (rotation[name][1] for name in ROTATION)
    v = x.astype(np.float64) * scales
    for channels, angles in zip(pairs + np.arange(x.shape[1]) // 128 * 128, theta.astype(np.float64), strict=True):
        i, j, cos, sin = channels[::2], channels[1::2], np.cos(angles), np.sin(angles)
        v[:, i], v[:, j] = cos * v[:, i] + sin * v[:, j], cos * v[:, j] - sin * v[:, i]
    return v


def rotated(krot: int = 8, **changes: Any) -> files.Sample:
    sample = files.mxfp4((40, 256), (120, 128)).having(**draw_rotation(256, krot) | changes)
    return sample.configured(quant_method="paroquant_mxfp4", krot=krot)


def with_value(name: str, index: tuple[int, int], value: float) -> files.Sample:
    dtype, values = draw_rotation(256)[name]
    values[index] = value
    return rotated(**{name: (dtype, values)})


def dense_weight(tensors: files.Tensors, layer: str) -> np.ndarray:
    """What a stored MXFP4 layer multiplies a plain input by."""
    packed, scales = tensors[f"{layer}.weight"][1], tensors[f"{layer}.weight_scale"][1]
    codes = np.stack([packed & 15, packed >> 4], -1).reshape(len(packed), -1)
    weight = files.E2M1[codes] * 2.0 ** (scales.repeat(32, -1) - 127.0)
    if f"{layer}.theta" not in tensors:
        return weight
    return weight @ rotate(np.eye(weight.shape[1]), {name: tensors[f"{layer}.{name}"] for name in ROTATION}).T


@pytest.fixture(scope="module")
def base(tmp_path_factory) -> Path:
    return tiny.write_model(tmp_path_factory.mktemp("paro") / "base", **SIZES)


@pytest.fixture(scope="module")
def lender(base) -> Path:
    """An INT4 checkpoint of `base`, under another prefix, as far as its rotations go."""
    tensors: files.Tensors = {}
    for seed, layer in enumerate(tiny.projections(base)):
        rows, cols = tiny.read_weights(base)[f"{layer}.weight"].shape
        own = draw_rotation(cols, seed=seed) | {"qweight": ("I32", np.ones((cols, rows // 8), np.int32))}
        tensors |= {f"{layer.replace('model.', 'model.language_model.')}.{name}": own[name] for name in own}
    sample = files.Sample(np.zeros(0), {}, extra=tensors).configured(quant_method="paroquant", group_size=128)
    return sample.write(base.parent / "int4")


@pytest.fixture(scope="module")
def model(base, lender) -> Path:
    output = base.parent / "rotated"
    words = ["convert", base, "-o", output, "--to", "paro-mxfp4", "--rotations", lender]
    assert halfbyte._cli.main(list(map(str, words))) == 0
    return output


@pytest.mark.parametrize("krot", [1, 5, 8])
def test_a_layer_rotates_its_input(command, tmp_path, device, krot):
    sample = rotated(krot)
    x = np.random.default_rng(0).normal(size=(3, 256)).astype(np.float32)
    y = files.trace_layer(command, sample.write(tmp_path / "model"), LAYER, x, "--device", device)["y"]
    assert relative_error(y, rotate(x, draw_rotation(256, krot)) @ sample.weight.T) < 2e-6


@pytest.mark.parametrize("kinds", ["aab", "aba", "aAa", "a-b"])
def test_merged_layers_each_keep_their_own_rotation(command, tmp_path, device, kinds):
    first = draw_rotation(256, 3)
    rescaled = first | {"channel_scales": draw_rotation(256, seed=1)["channel_scales"]}
    rotations = [{"a": first, "A": rescaled, "b": draw_rotation(256, 3, seed=2), "-": {}}[kind] for kind in kinds]
    parts = {name: files.mxfp4((rows, 256), (120, 128)) for name, rows in {"q": 64, "k": 32, "v": 7}.items()}
    tensors = {
        name + suffix: tensor
        for (name, part), rotation in zip(parts.items(), rotations, strict=True)
        for suffix, tensor in part.having(**rotation).tensors.items()
    }
    files.Sample(np.zeros(0), {}, extra=tensors).configured(quant_method="paroquant_mxfp4", krot=3).write(
        tmp_path / "m"
    )
    x = np.random.default_rng(0).normal(size=(3, 256)).astype(np.float32)
    options = {"layer": list(parts), "precision": "w4a8"}
    tiny.write_case(tmp_path, {"family": "linear", "model": "m", "order": ["y", "act_scale"], "options": options}, x=x)
    assert command("trace", tmp_path, "-o", tmp_path / "out.safetensors", "--device", device).status == 0
    stages = load_file(tmp_path / "out.safetensors")
    turned = np.stack([rotate(x, rotation) if rotation else x for rotation in rotations])
    y = np.hstack([rows @ part.weight.T for rows, part in zip(turned, parts.values(), strict=True)])
    assert relative_error(stages["y"], y) < 2e-6
    assert relative_error(stages["act_scale"], abs(turned).max(-1) / 448) < 2e-6


def test_inspect_shows_rotations_with_or_without_a_config(command, tmp_path):
    for index, sample in enumerate([rotated(3), rotated(3).configured()]):
        report = command("inspect", sample.write(tmp_path / str(index)), "--verify", "--json").json()
        assert (report["dialect"], report["notes"]) == ("paroquant", [])
        assert (report["layers"][0]["extras"], report["layers"][0]["krot"]) == (["rotation"], 3)


CONVERT = "halfbyte convert BASE_MODEL -o DIR --to paro-mxfp4 --rotations"
REFUSED = {
    "a repeated channel": (with_value("pairs", (2, 130), draw_rotation(256)["pairs"][1][2, 131]), "twice", "group 1"),
    "a large channel": (with_value("pairs", (7, 0), 128), ".pairs has the channel 128", "range", "round 7"),
    "a negative channel": (with_value("pairs", (0, 0), -1), ".pairs has the channel -1"),
    "a nan angle": (with_value("theta", (0, 3), np.nan), ".theta is NaN"),
    "an infinite scale": (with_value("channel_scales", (0, 3), np.inf), ".channel_scales is NaN or infinite"),
    "no angles": (rotated(theta=None), ".theta is missing"),
    "no scales": (rotated(channel_scales=None), ".channel_scales is missing"),
    "wide pairs": (rotated(pairs=("I32", np.zeros((8, 256), np.int32))), ".pairs is I32", "I16 [krot, 256]"),
    "nine rounds": (rotated(9).configured(), "[9, 256]", "1 to 8"),
    "few angles": (rotated(theta=draw_rotation(256, 7)["theta"]), ".theta is F16 [7, 128]", "[8, 128]"),
    "few scales": (rotated(channel_scales=draw_rotation(128)["channel_scales"]), ".channel_scales", "[1, 256]"),
    "ragged inputs": (files.mxfp4().having(**draw_rotation(128)).having(pairs=files.f32([0])), ".theta", "96 inputs"),
    "dense weights": (rotated(weight=files.f32(np.ones((40, 256))), weight_scale=None), ".pairs", "is f32"),
    "int4": (rotated().configured(quant_method="paroquant"), "INT4", CONVERT),
    "int4, no config": (rotated(qweight=("I32", np.ones((256, 5), np.int32))).configured(), "INT4", CONVERT),
    "int5": (rotated().configured(quant_method="paroquant", bits=5), "INT5", CONVERT),
    "mxfp6": (rotated().configured(quant_method="paroquant_mxfp6"), "MXFP6", CONVERT),
    "mxfp6, no config": (rotated(weight=("U8", np.ones((40, 192), np.uint8))).configured(), "MXFP6", CONVERT),
    "other bits": (rotated().configured(quant_method="paroquant_mxfp4", bits=6), "bits is 6"),
    "other groups": (rotated().configured(quant_method="paroquant_mxfp4", group_size=64), "group_size is 64"),
    "no rounds": (rotated().configured(quant_method="paroquant_mxfp4", krot=0), "krot is 0"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_right_is_refused_by_every_reader(command, tmp_path, name):
    sample, *words = REFUSED[name]
    path = sample.write(tmp_path / "model")
    for job in (["inspect", "--verify"], ["check", "--modules", "down_proj"], ["convert", "-o", tmp_path / "out"]):
        outcome = command(job[0], path, *job[1:])
        assert outcome.refused(str(path), *words), outcome.stderr


def test_borrowed_rotations_are_stored_and_the_weights_follow_them(base, lender, model):
    stored, lent, original = files.read_tensors(model), files.read_tensors(lender), tiny.read_weights(base)
    config = json.loads((model / "config.json").read_text())["quantization_config"]
    assert config == {"quant_method": "paroquant_mxfp4", "format": "mxfp4", "bits": 4, "group_size": 128, "krot": 8}
    for layer in tiny.projections(base):
        for name in ROTATION:
            dtype, values = lent[f"{layer.replace('model.', 'model.language_model.')}.{name}"]
            assert stored[f"{layer}.{name}"][0] == dtype
            np.testing.assert_array_equal(stored[f"{layer}.{name}"][1], values, strict=True)
        # MXFP4 costs Gaussian weights 0.11, and uneven scales a little more. Any wrong basis gives 1.4.
        assert relative_error(dense_weight(stored, layer), original[f"{layer}.weight"]) < 0.135


def test_a_model_equals_its_dense_twin_and_defaults_to_e4m3(base, model, tmp_path, device):
    twin = shutil.copytree(base, tmp_path / "twin")
    stored = files.read_tensors(model)
    layers = tiny.projections(base)
    tiny.edit_weights(twin, {f"{layer}.weight": dense_weight(stored, layer).astype("f4", "C") for layer in layers})
    ids = tiny.random_ids(9)
    exact = halfbyte.load(model, device=device, dtype="f32", precision="w4a16")
    assert relative_error(exact.logits(ids), halfbyte.load(twin, device="cpu").logits(ids)) < 1e-5
    run = halfbyte.load(model, device=device).perplexity(ids)["run"]
    assert (run["precision"], run["recipes"]) == ("w4a8", ["wide", "e4m3-token"])


@pytest.mark.parametrize(("to", "bound"), [("bf16", 2e-3), ("nvfp4", 0.09), ("mxfp4", 0.125)])
def test_another_format_gets_the_rotation_folded_in(command, tmp_path, to, bound):
    sample = rotated()
    source = sample.write(tmp_path / "model")
    report = command("convert", source, "-o", tmp_path / "out", "--to", to, "--json").json()
    assert any("folded" in note for note in report["notes"])
    assert not any(name.endswith(ROTATION) for name in files.read_tensors(tmp_path / "out"))
    folded = files.weight_of(command, tmp_path / "out", sample)
    assert relative_error(folded, dense_weight(files.read_tensors(source), LAYER)) < bound


def test_rotations_are_kept_or_the_conversion_is_refused(command, model, tmp_path):
    before = files.read_tensors(model)
    for index, flags in enumerate([[], ["--to", "paro-mxfp4"]]):
        assert command("convert", model, "-o", tmp_path / str(index), *flags, "--json").json()["dialect"] == "paroquant"
        np.testing.assert_equal(files.read_tensors(tmp_path / str(index)), before)
    assert command("convert", model, "-o", tmp_path / "out", "--dialect", "quark").refused("rotations", "--to mxfp4")


def test_learning_follows_the_calibration_and_reports_what_stays_unrotated(command, tmp_path):
    base = tiny.write_model(tmp_path / "base", **SIZES | {"intermediate_size": 160, "num_hidden_layers": 1})
    gain = np.where(np.arange(128) % 32 == 5, 20, 1).astype(np.float32)
    tiny.edit_weights(base, {"model.layers.0.input_layernorm.weight": gain})
    (tmp_path / "text").write_text("Every layer learns from what it reads, and from nothing else. " * 3)
    x = np.random.default_rng(0).normal(size=(64, 128)) * gain
    layer = "model.layers.0.self_attn.q_proj"
    errors = []
    for index, flags in enumerate([[], ["--calibration", tmp_path / "text"]]):
        output = tmp_path / str(index)
        report = command("convert", base, "-o", output, "--to", "paro-mxfp4", "--steps", 40, *flags, "--json").json()
        by_name = {entry["name"]: entry for entry in report["layers"]}
        assert (by_name[LAYER]["rotation"], by_name[layer]["rotation"]) == ("none", "learned")
        assert any("unrotated" in note and "128" in note and LAYER in note for note in report["notes"])
        assert any("weights' own error" in note for note in report["notes"]) == (not flags)
        stored = files.read_tensors(output)
        assert (stored[f"{layer}.channel_scales"][1] == 1).all() == (not flags)
        weight = dense_weight(stored, layer)
        errors.append(relative_error(x @ weight.T, x @ tiny.read_weights(base)[f"{layer}.weight"].T))
    assert errors[1] < 0.7 * errors[0]


def test_calibration_reaches_every_layer_of_qwen3_5(command, tmp_path):
    sizes = SIZES | {"intermediate_size": 128, "num_hidden_layers": 2, "linear_value_head_dim": 32}
    base = tiny.write_model(
        tmp_path / "base", **tiny.HYBRID | sizes | {"layer_types": ..., "full_attention_interval": 2}
    )
    (tmp_path / "text").write_text("Both mixers read this.")
    flags = ["--to", "paro-mxfp4", "--calibration", tmp_path / "text", "--steps", 2, "--json"]
    report = command("convert", base, "-o", tmp_path / "out", *flags).json()
    assert (report["notes"], [layer["rotation"] for layer in report["layers"]]) == ([], ["learned"] * 13)
    stored = files.read_tensors(tmp_path / "out")
    layers = [layer["name"] for layer in report["layers"]]
    tiny.edit_weights(base, {f"{layer}.weight": dense_weight(stored, layer).astype("f4", "C") for layer in layers})
    ids = tiny.random_ids(9)
    logits = halfbyte.load(tmp_path / "out", device="cpu", precision="w4a16").logits(ids)
    assert relative_error(logits, halfbyte.load(base, device="cpu").logits(ids)) < 2e-5


@pytest.mark.parametrize("exponent", [-80, 80])
def test_learning_ignores_the_size_of_the_weights(command, tmp_path, exponent):
    def learn(factor: float) -> Any:
        weight = np.random.default_rng(0).standard_t(3, size=(32, 128)) * factor
        source = files.Sample(weight, {".weight": files.f32(weight)}).write(tmp_path / f"dense{factor}")
        output = tmp_path / f"rotated{factor}"
        report = command("convert", source, "-o", output, "--to", "paro-mxfp4", "--steps", 10, "--json").json()
        return report["layers"][0]["output_error"], files.read_tensors(output)[f"{LAYER}.theta"][1]

    errors, angles = learn(1)
    assert errors["after"] < errors["before"]
    np.testing.assert_equal(learn(2.0**exponent), (errors, angles))


def test_rotations_that_do_not_fit_are_refused_and_nothing_is_written(command, base, lender, tmp_path):
    def convert(*flags: object) -> Any:
        return command("convert", base, "-o", tmp_path / "out", "--to", "paro-mxfp4", *flags)

    assert convert("--rotations", base).refused("no rotations to borrow")
    narrow = files.Sample(np.zeros(0), {}).having(**draw_rotation(128))
    assert convert("--rotations", narrow.write(tmp_path / "narrow")).refused(f"{LAYER}.pairs", "256 inputs")
    narrow.layer = "blocks.0.fc1"
    assert convert("--rotations", narrow.write(tmp_path / "other")).refused("for no layer")
    zero = with_value("channel_scales", (0, 7), 0).write(tmp_path / "zero")
    assert convert("--rotations", zero).refused(".channel_scales is 0", "channel 7")
    assert convert("--rotations", lender, "--steps", 3).refused("one or the other")
    assert convert("--dialect", "quark").refused("no --dialect")
    assert command("convert", base, "-o", tmp_path / "out", "--rotations", lender).refused("--to paro-mxfp4")
    assert not (tmp_path / "out").exists()


def test_only_the_rotations_of_a_hub_model_are_fetched(command, base, lender, model, tmp_path, monkeypatch):
    fetched = []

    class Counting(io.FileIO):
        def read(self, size: int = -1) -> bytes:
            fetched.append(size)
            return super().read(size)

    class Hub:
        def ls(self, path: str, detail: bool) -> list[str]:
            return [f"{path}/{file.name}" for file in lender.iterdir()]

        def cat_file(self, path: str) -> bytes:
            return (lender / Path(path).name).read_bytes()

        def open(self, path: str, mode: str, cache_type: str) -> Counting:
            return Counting(lender / Path(path).name)

    # `setattr` would first import the real one, which is slow.
    monkeypatch.setitem(vars(huggingface_hub), "HfFileSystem", Hub)
    assert command("convert", base, "-o", tmp_path / "out", "--to", "paro-mxfp4", "--rotations", "a/b").status == 0
    np.testing.assert_equal(files.read_tensors(tmp_path / "out"), files.read_tensors(model))
    weights = sum(values.nbytes for name, (_, values) in files.read_tensors(lender).items() if "qweight" in name)
    assert sum(fetched) == (lender / "model.safetensors").stat().st_size - weights


def test_synth_rotates_the_layers_that_can_be(command, tmp_path):
    command("synth", "smollm2-135m", "-o", tmp_path / "out", "--layers", 1, "--to", "paro-mxfp4", "--json").json()
    report = command("inspect", tmp_path / "out", "--verify", "--json").json()
    assert [layer["name"] for layer in report["layers"] if "krot" in layer] == [LAYER]


@pytest.mark.parametrize("flags", [[], ["--dtype", "bf16"], ["--precision", "w4a16"], ["--precision", "w4a4"]])
def test_check_of_whole_layers_finds_no_divergence(command, model, device, flags):
    assert (
        command("check", model, "--device", device, "--rows", 20, *flags, "--json").json()["first_divergence"] is None
    )


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["qkv_proj,down_proj"], [(0, 128, [128, 64, 64], 3), (0, 256, [128], 1)]),
        (["mlp.gate_proj,mlp.up_proj,self_attn.o_proj"], [(0, 128, [256, 256], 2), (0, 128, [128], 1)]),
        (["language_model.model.layers.1.mlp.gate_up_proj"], [(1, 128, [256, 256], 2)]),
        (["model.layers.0.self_attn.q_proj,1.self_attn.k_proj"], [(0, 128, [128], 1), (1, 128, [64], 1)]),
        (["layers.1.qkv_proj,1.down_proj"], [(1, 128, [128, 64, 64], 3), (1, 256, [128], 1)]),
        (["o_proj", "--layers", "0-1"], [(0, 128, [128], 1), (1, 128, [128], 1)]),
        (["qkv_proj,down_proj", "--tp", 2, "--rank", 1], [(0, 128, [64, 32, 32], 3), (0, 128, [128], 1)]),
        (["qkv_proj", "--tp", 4, "--rank", 3], [(0, 128, [32, 32, 32], 3)]),
    ],
)
def test_check_of_modules_finds_merges_and_shares_them(command, model, device, flags, expected):
    report = command("check", model, "--device", device, "--rows", "1,9", "--json", "--modules", *flags).json()
    found = [
        (int(m["name"].split(".")[2]), m["K"], m["partitions"], m["distinct_rotations"]) for m in report["modules"]
    ]
    assert found == expected
    assert report["first_divergence"] is None
    assert len(report["stages"]) == len(expected) * 2 * 11
    # The output's rounding to bf16 is all that is left.
    assert all(1e-3 < result["reference"]["relative"] < 4e-3 for m in report["modules"] for result in m["rows"])


def test_check_of_modules_prints_a_table_and_refuses_what_it_cannot_run(command, base, model):
    def check(*flags: object, path: Path = model) -> Any:
        return command("check", path, "--rows", "1,5", *flags)

    printed = check("--modules", "qkv_proj").stdout
    kernels = check("--modules", "qkv_proj", "--json").json()["modules"][0]["rows"][0]["kernels"]
    assert kernels
    for words in ["K=128 N=256", "[128, 64, 64], 3 distinct", "/1280", "no div", *kernels]:
        assert words in printed
    assert check("--modules", "fc9").refused("no module named 'fc9'")
    assert check("--modules", "o_proj", "--tp", 2).refused("o_proj.weight cannot be split", "128 inputs", "2 ranks")
    assert check("--modules", "q_proj", "--tp", 2, "--rank", 2).refused("--rank 2")
    assert check("--modules", "q_proj", path=base).refused("is f32", "FP4")
    assert check().refused("for --modules")


def test_check_of_modules_names_an_error_that_is_not_finite(command, model, monkeypatch):
    report = command("check", model, "--rows", 1, "--modules", "o_proj", "--json").json()
    report["modules"][0]["rows"][0]["producers"]["add_norm"]["hs"]["relative"] = None
    monkeypatch.setattr(halfbyte._core, "check_modules", lambda *_, **__: report)
    assert command("check", model, "--modules", "o_proj").stdout.count("not finite") == 1
