"""ComfyUI's integer and FP8 layers, as comfy-kitchen writes, decodes and multiplies them."""

import json

import numpy as np
import pytest

import halfbyte
from checkpoint_files import trace_layer
from halfbyte import _cli
from tiny_language import relative_error, write_case, write_model

torch = pytest.importorskip("torch", reason="needs the [reference] extra")
layouts = pytest.importorskip("comfy_kitchen.tensor", reason="needs the [reference] extra")
files = pytest.importorskip("safetensors.torch")

GROUPED = layouts.AsymW4A8Int8Layout
INT8 = {"is_weight": True, "per_channel": True}
# The marker, and the layout with its options.
KINDS = {
    "convrot": (
        {"format": "int8_tensorwise", "convrot": True},
        layouts.TensorWiseINT8Layout,
        {**INT8, "convrot": True},
    ),
    "int8": ({"format": "int8_tensorwise"}, layouts.TensorWiseINT8Layout, INT8),
    "fp8": ({"format": "float8_e4m3fn"}, layouts.TensorCoreFP8Layout, {}),
    "w6a8": ({"format": "w6a8_int8"}, GROUPED, {"bits": 6}),
    "w6a8 in 32s": ({"format": "w6a8_int8", "params": {"group_size": 32}}, GROUPED, {"bits": 6, "group_size": 32}),
    "w4a8": ({"format": "asym_w4a8_int8", "convrot": True, "group_size": 16}, GROUPED, {}),
    "w4a8 uniform": ({"format": "asym_w4a8_int8"}, GROUPED, {"codebook": False}),
    "w4a8 in 4s": ({"format": "asym_w4a8_int8", "group_size": 4}, GROUPED, {"group_size": 4}),
    "w4a8 f32": ({"format": "asym_w4a8_int8"}, GROUPED, {"scale_dtype": torch.float32}),
    "w4a8 turned in 64s": ({"format": "asym_w4a8_int8", "convrot_groupsize": 64}, GROUPED, {"convrot_groupsize": 64}),
    "w4a4": ({"format": "convrot_w4a4", "linear_dtype": "int4"}, layouts.TensorCoreConvRotW4A4Layout, {}),
}
CLIP = {"width": 96, "height": 64, "frames": 22, "steps": 2, "text_tokens": 7}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in CLIP.items()]


def quantised(kind, layer, weight, **changes):
    """The layer's tensors, and comfy-kitchen's own tensor of them."""
    marker, layout, options = KINDS[kind]
    codes, settings = layout.quantize(weight, **options | changes)
    tensors = {f"{layer}.weight{end}": t.contiguous() for end, t in layout.state_dict_tensors(codes, settings).items()}
    tensors[f"{layer}.comfy_quant"] = torch.tensor(list(json.dumps(marker).encode()), dtype=torch.uint8)
    return tensors, layouts.QuantizedTensor(codes, layout.__name__, settings)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[0]))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "layer.safetensors"


@pytest.mark.parametrize("kind", KINDS)
def test_weights_are_comfy_kitchens(command, path, kind, device):
    tensors, theirs = quantised(kind, "fc", normal(72, 768))
    files.save_file(tensors, path)
    x = normal(5, 768)
    ours = trace_layer(command, path, "fc", x.numpy(), "--device", device, "--dtype=f32")
    assert relative_error(ours["weight"], theirs.dequantize()) < 1e-6
    assert relative_error(ours["y"], x.double() @ theirs.dequantize().double().T) < 1e-5
    assert command("inspect", path, "--verify").status == 0


@pytest.mark.parametrize("kernels", ["best", "portable"])
@pytest.mark.parametrize("kind", ["convrot", "w6a8", "w4a8", "w4a8 in 4s"])
def test_w4a8_rounds_a_convrot_input_as_comfy_kitchen_does(command, path, kind, kernels, device):
    tensors, theirs = quantised(kind, "fc", normal(72, 768))
    files.save_file(tensors, path)
    x = normal(150, 768)
    flags = ["--device", device, "--kernels", kernels, "--dtype=f32", "--recipe=int8-hadamard"]
    ours = trace_layer(command, path, "fc", x.numpy(), *flags)["y"]
    # Rounding itself moves the result by 0.8%; this leaves room for a few codes on a tie.
    assert relative_error(ours, torch.nn.functional.linear(x, theirs)) < 3e-4


def test_group_scales_may_be_saved_as_bytes(command, path):
    tensors, theirs = quantised("w6a8", "fc", normal(8, 256))
    files.save_file(tensors | {"fc.weight_s_rel": tensors["fc.weight_s_rel"].view(torch.uint8)}, path)
    assert relative_error(trace_layer(command, path, "fc", np.ones((1, 256)))["weight"], theirs.dequantize()) < 1e-6


@pytest.mark.parametrize(
    ("kind", "options", "changes", "words"),
    [
        ("w4a8", {"symmetric": False}, {}, ["weight_correction", "zero points"]),
        ("w4a8", {"bits": 6}, {}, ["weight_s_rel", "int4", "384 inputs"]),
        ("w4a8", {"group_size": 32}, {}, ["weight_s_rel", "groups of 16"]),
        ("w4a8", {}, {"fc.comfy_quant": None}, ["weight_s_rel", "no marker"]),
        ("w4a8", {}, {"fc.weight_s_channel": None}, ["weight_s_channel", "missing"]),
        ("w4a8", {}, {"fc.weight_codebook": torch.ones(8)}, ["weight_codebook", "16 levels"]),
        ("w4a8", {}, {"fc.weight_codebook": torch.full((16,), torch.nan)}, ["weight_codebook", "NaN"]),
        ("w6a8", {}, {"fc.weight_codebook": torch.ones(16)}, ["weight_codebook", "no use"]),
        ("w6a8", {}, {"fc.weight_s_rel": torch.full((8, 16), 127, dtype=torch.uint8)}, ["weight_s_rel", "NaN"]),
        ("w4a4", {}, {"fc.weight": torch.ones(8, 256)}, ["fc.weight", "I8"]),
    ],
)
def test_a_layer_that_cannot_be_right_is_refused(command, path, kind, options, changes, words):
    tensors = quantised(kind, "fc", normal(8, 256), **options)[0] | changes
    files.save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)
    assert command("inspect", path, "--verify").refused(*words)


@pytest.fixture(scope="module")
def denoiser(tmp_path_factory):
    """Gives a tiny H3 with its blocks in some kind, and the same weights in float32."""
    folder = tmp_path_factory.mktemp("denoisers")
    assert _cli.main(["synth", "h3-tiny", "-o", str(folder / "base.safetensors"), "--to=bf16"]) == 0

    def write(kind, change=lambda tensors: None):
        packed = files.load_file(folder / "base.safetensors")
        change(packed)
        decoded = dict(packed)
        for name, weight in decoded.items():
            if name.startswith("blocks.") and "adaln" not in name and weight.ndim == 2 and weight.shape[1] % 256 == 0:
                tensors, theirs = quantised(kind, name.removesuffix(".weight"), weight.float())
                packed |= tensors
                decoded[name] = theirs.dequantize().contiguous()
        paths = folder / f"{kind}.safetensors", folder / f"{kind} decoded.safetensors"
        for tensors, target in zip((packed, decoded), paths, strict=True):
            files.save_file(tensors, target)
        return paths

    return write


@pytest.mark.parametrize("kind", ["convrot", "int8", "fp8", "w6a8", "w4a8", "w4a4"])
def test_a_denoiser_runs_in_eight_bits_with_a_lora_fused_or_not(command, denoiser, tmp_path, kind, device):
    packed, decoded = denoiser(kind)
    assert command("synth", "h3-tiny-lora", "-o", tmp_path / "lora.safetensors").status == 0

    def sample(path, fused=True, **how):
        model = halfbyte.load(path, device=device, **how)
        model.load_lora(tmp_path / "lora.safetensors", name="lora")
        model.set_loras({"lora": 1})
        for fusion in ("modulate_fusion", "swiglu_fusion", "lora_producer_fusion"):
            model.set_fusion(fusion, fused)
        return model.sample(**CLIP)

    expected = sample(decoded, dtype="f32", precision="w4a16")["video"]
    assert relative_error(sample(packed, dtype="f32", precision="w4a16")["video"], expected) < 1e-5
    how = {"recipe": "int8-hadamard"} if kind in ("int8", "fp8") and device == "cpu" else {}
    run = sample(packed, **how)
    assert "int8-hadamard" in run["run"]["recipes"]
    assert {"modulate_fusion", "lora_producer_fusion"} <= set(run["run"]["used"])
    assert relative_error(run["video"], expected) < 0.02
    assert np.array_equal(run["video"], sample(packed, fused=False, **how)["video"])
    assert command("check", packed, "--device", device).status == 0


def plant(tensors):
    tensors["blocks.1.norm2.weight"][:2] *= 1024
    tensors["blocks.1.mlp.fc1.weight"][:, :2] = 0


@pytest.mark.parametrize(("kind", "recipe"), [("convrot", "wide"), ("w6a8", "wide"), ("fp8", "e4m3-token")])
def test_the_guard_moves_a_layer_with_outliers_to_what_its_weights_take(
    command, denoiser, tmp_path, kind, recipe, device
):
    if kind == "fp8" and device == "cpu":
        recipe = None  # its input stays as it is
    output = tmp_path / "latents.safetensors"
    report = command("sample", denoiser(kind, plant)[0], "-o", output, *FLAGS, "--device", device, "--json").json()
    assert [(layer["name"], layer["recipe"]) for layer in report["guarded"]] == [("blocks.1.fc1", recipe)] * bool(
        recipe
    )


def test_a_recipe_that_convrot_replaces_leaves_the_guard_on(command, denoiser, tmp_path):
    flags = ["-o", tmp_path / "latents.safetensors", *FLAGS, "--recipe=int8-block", "--json"]
    report = command("sample", denoiser("convrot", plant)[0], *flags).json()
    assert [layer["name"] for layer in report["guarded"]] == ["blocks.1.fc1"]


def test_a_fusion_can_be_compared_on_fp8_layers(command, denoiser, tmp_path):
    flags = ["-o", tmp_path / "latents.safetensors", *FLAGS, "--recipe=e4m3-token", "--compare-fusion=swiglu_fusion"]
    assert command("sample", denoiser("fp8")[0], *flags).status == 0


def test_a_trace_of_a_mixed_file_is_replayed_in_the_recipe_that_was_asked_for(command, tmp_path):
    model = write_model(tmp_path / "model", intermediate_size=256)
    tensors = files.load_file(model / "model.safetensors")
    for name, weight in dict(tensors).items():
        if name.endswith("_proj.weight"):
            tensors |= quantised("convrot" if "down" in name else "fp8", name.removesuffix(".weight"), weight)[0]
    files.save_file(tensors, model / "model.safetensors")
    order = ["embedded", "layers.0.norm1", "layers.0.qkv"]
    case = write_case(tmp_path / "case", {"family": "lm", "model": "../model", "order": order}, input_ids=np.arange(9))
    trace = tmp_path / "trace.safetensors"
    assert command("trace", case, "-o", trace, "--precision=w4a8", "--device=cpu").status == 0
    assert command("diff", trace, "--model", model).status == 0


@pytest.mark.parametrize("kind", ["w6a8", "w4a8", "w4a4"])
def test_convert_keeps_the_values_of_packed_integers(command, denoiser, tmp_path, kind):
    packed, decoded = denoiser(kind)
    name = "blocks.1.mlp.fc1.weight"
    expected = files.load_file(decoded)[name]
    for flags, bound in (["--dialect=comfy"], 1e-6), (["--to=bf16"], 2e-3), (["--to=nvfp4"], 0.1):
        output = tmp_path / f"{bound}.safetensors"
        assert command("convert", packed, "-o", output, *flags).status == 0
        assert relative_error(halfbyte.load(output).tensor(name), expected) < bound
