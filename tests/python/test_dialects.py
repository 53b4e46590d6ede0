"""Reading every dialect, and telling them apart."""

import json

import numpy as np
import pytest

import checkpoint_files as files
from checkpoint_files import LAYER, SAMPLES, f32, marker, trace_layer, weight_of
from tiny_language import relative_error

ROUNDING = 2e-7  # a few roundings to f32


def assert_reads(command, tmp_path, sample, *flags):
    weight = weight_of(command, sample.write(tmp_path / "model"), sample, *flags)
    assert relative_error(weight, sample.weight) <= ROUNDING


@pytest.mark.parametrize("name", SAMPLES)
def test_a_layer_has_the_weights_of_its_formula(command, tmp_path, name):
    build, dialect, layer_format = SAMPLES[name]
    sample = build()
    assert_reads(command, tmp_path, sample)
    report = command("inspect", tmp_path / "model", "--verify", "--json").json()
    assert report["dialect"] == dialect
    [layer] = report["layers"]
    assert (layer["name"], layer["format"]) == (sample.layer, layer_format)
    assert (layer["rows"], layer["cols"]) == sample.weight.shape[-2:]


def test_small_block_scales_are_as_exact_as_large_ones(command, tmp_path):
    sample = files.modelopt()
    weight = weight_of(command, sample.write(tmp_path / "model"), sample)
    np.testing.assert_allclose(weight, sample.weight, rtol=ROUNDING, atol=0)


@pytest.mark.parametrize("codes", ["U8", "I8", "F4"])
@pytest.mark.parametrize("scales", ["U8", "F8_E4M3", "F8_E8M0"])
@pytest.mark.parametrize("build", [files.modelopt, files.mxfp4])
def test_the_declared_type_of_a_byte_does_not_change_its_meaning(command, tmp_path, build, codes, scales):
    sample = build()
    sample.having(
        weight=(codes, sample.tensors[".weight"][1]), weight_scale=(scales, sample.tensors[".weight_scale"][1])
    )
    assert_reads(command, tmp_path, sample)


@pytest.mark.parametrize(
    "scale", [("F16", np.array(0.25, np.float16)), ("BF16", np.array([0x3E80], np.uint16)), ("F64", np.array([0.25]))]
)
def test_a_global_scale_may_have_any_float_type(command, tmp_path, scale):
    assert_reads(command, tmp_path, files.modelopt(scale=0.25).having(weight_scale_2=scale))


LAYOUTS = {
    "modelopt": {},
    "comfy": {"high_first": True, "swizzled": True},
    "modelopt-swizzled": {"swizzled": True},
    "modelopt-swapped": {"high_first": True},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_shapes_that_fit_two_layouts_are_refused_until_one_is_chosen(command, tmp_path, layout):
    sample = files.nvfp4((128, 128), **LAYOUTS[layout])
    assert command("inspect", sample.write(tmp_path / "model")).refused("--layout modelopt", "--layout comfy")
    assert_reads(command, tmp_path, sample, "--layout", layout)


@pytest.mark.parametrize("layout", ["modelopt", "comfy"])
def test_one_telling_shape_settles_the_whole_file_and_says_what_is_assumed(command, tmp_path, layout):
    sample = files.nvfp4((128, 128), **LAYOUTS[layout])
    sample.extra = {f"z{suffix}": tensor for suffix, tensor in files.nvfp4((48, 96), **LAYOUTS[layout]).tensors.items()}
    assert_reads(command, tmp_path, sample)
    report = command("inspect", tmp_path / "model", "--json").json()
    assert report["dialect"] == layout
    assert "assumed" in report["evidence"][0]


def test_a_marker_outranks_a_config_beside_the_file(command, tmp_path):
    assert_reads(command, tmp_path, files.comfy((128, 128)).configured(quant_method="modelopt"))


def test_a_marker_and_a_config_in_one_header_need_a_choice(command, tmp_path):
    sample = files.nvfp4((128, 128), swizzled=True).having(comfy_quant=marker(format="nvfp4"))
    sample.metadata = {"quantization_config": json.dumps({"quant_method": "modelopt"})}
    assert command("inspect", sample.write(tmp_path / "model")).refused("--layout modelopt-swizzled", "--layout comfy")
    assert_reads(command, tmp_path, sample, "--layout", "modelopt-swizzled")


def test_a_config_may_swap_the_nibbles(command, tmp_path):
    sample = files.nvfp4((128, 128), high_first=True).configured(quant_method="modelopt", swap_weight_nibbles=True)
    assert_reads(command, tmp_path, sample)


def test_hf_quant_config_alone_names_the_layout(command, tmp_path):
    sample = files.nvfp4((128, 128))
    sample.files = {"hf_quant_config.json": {"quantization": {"quant_algo": "NVFP4"}}}
    assert_reads(command, tmp_path, sample)


@pytest.mark.parametrize("entry", ["nvfp4", {"format": "nvfp4"}])
@pytest.mark.parametrize("prefixes", [("", ""), ("model.diffusion_model.", ""), ("", "model.diffusion_model.")])
def test_a_header_marker_overrides_a_tensor_under_either_prefix(command, tmp_path, entry, prefixes):
    sample = files.comfy((128, 128)).having(comfy_quant=marker(format="mxfp8"))
    sample.layer = f"{prefixes[0]}blocks.0.fc1"
    sample.extra = {f"{prefixes[0]}refiner.blocks.0.fc1.weight": f32(np.ones((2, 2)))}
    sample.metadata = {"_quantization_metadata": json.dumps({"layers": {f"{prefixes[1]}blocks.0.fc1": entry}})}
    assert_reads(command, tmp_path, sample)


def test_grouped_heads_give_a_fused_matrix_unequal_parts(command, tmp_path):
    sample = files.fused(rows=(32, 8, 8), scales=(0.01, 0.1, 0.03))
    sample.layer = "model.layers.0.self_attn.qkv_proj"
    sample.files["config.json"] |= {"num_attention_heads": 4, "num_key_value_heads": 1}
    assert_reads(command, tmp_path, sample)


def test_padding_inside_a_block_is_cut_off(command, tmp_path):
    sample = files.comfy((48, 96))
    codes = sample.tensors[".weight"][1].copy()
    codes[:, 44:] = 0
    sample.having(weight=("U8", codes)).weight = sample.weight[:, :88]
    assert_reads(command, tmp_path, sample)


def test_the_pre_quant_scale_and_the_bias_are_applied(command, tmp_path):
    factors, bias, x = np.linspace(0.5, 2, 96), np.arange(40) * 100.0, np.random.default_rng(0).normal(size=(3, 96))
    sample = files.modelopt().having(pre_quant_scale=f32(factors), bias=f32(bias))
    y = trace_layer(command, sample.write(tmp_path / "model"), LAYER, x)["y"]
    assert relative_error(y, (x * factors) @ sample.weight.T + bias) <= 1e-6


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        (files.modelopt().having(input_scale=f32(0.25)), 0.25),
        (files.compressed_tensors().having(input_global_scale=f32([4])), 0.25),
        (files.fused().having(input_scale=f32([0.125, 0.25])), 0.25),
        (files.modelopt().having(input_scale=f32(0)), 1 / 2688),
        (files.modelopt().having(input_scale=f32(np.ones((0, 122)))), 1 / 2688),
        (files.compressed_tensors().having(input_global_scale=f32([0])), 1 / 2688),
        (files.compressed_tensors().having(input_global_scale=f32([np.inf])), 1 / 2688),
    ],
)
def test_an_activation_scale_is_a_multiplier_or_else_comes_from_the_input(command, tmp_path, sample, expected):
    stages = trace_layer(command, sample.write(tmp_path / "model"), LAYER, np.ones((1, 96)), precision="w4a4")
    assert stages["act_global_scale"] == pytest.approx([expected])


def test_a_global_scale_of_zero_is_harmless_over_zero_codes(command, tmp_path):
    sample = files.modelopt(scale=0).having(weight=("U8", np.full((40, 48), 0x80, np.uint8)))
    assert not weight_of(command, sample.write(tmp_path / "model"), sample).any()


def test_a_model_cast_to_fp8_loads_with_a_note(command, tmp_path):
    assert_reads(command, tmp_path, files.eight_bit("F8_E4M3", 1).having(weight_scale=None))
    assert "no scale" in command("inspect", tmp_path / "model", "--json").json()["notes"][0]


def test_each_layer_has_its_own_format_whatever_the_config_says(command, tmp_path):
    sample = files.nvfp4((128, 128)).having(k_scale=f32(1)).configured(quant_method="fp8")
    settings = {"quant_algo": "MIXED_PRECISION", "group_size": 64, "exclude_modules": ["*.mlp.*"]}
    sample.files["hf_quant_config.json"] = {"quantization": settings}
    for name, other in {"fp8": files.fp8_blocks("scale", "F8_E8M0"), "mxfp4": files.deepseek_mxfp4()}.items():
        sample.extra |= {name + suffix: tensor for suffix, tensor in other.tensors.items()}
    sample.extra["f32.weight"] = f32(np.ones((2, 2)))
    assert_reads(command, tmp_path, sample)
    report = command("inspect", tmp_path / "model", "--verify", "--json").json()
    assert report["dialect"] == "modelopt"
    assert [layer["format"] for layer in report["layers"]] == ["f32", "fp8", "nvfp4", "mxfp4"]
    assert "excludes 1 layer" in report["notes"][0]
    assert "group size is 64" in report["notes"][1]
