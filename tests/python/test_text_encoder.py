"""H3's text encoder in bf16 and from INT8 files, against itself in float32. test_h3_pipeline.py has upstream's."""

import json

import numpy as np
import pytest
from safetensors import deserialize
from safetensors.numpy import load_file, save_file

from halfbyte import _cli
from tiny_language import relative_error


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The config and the tensors of a dense encoder, whose vision tower has sharp attention in heads of 72."""
    folder = tmp_path_factory.mktemp("text") / "models"
    assert _cli.main(["synth", "h3-pipeline-tiny", "--layers", "3", "--to", "bf16", "-o", str(folder)]) == 0
    tensors = {}
    for name, stored in deserialize((folder / "text_encoders/text_encoder.safetensors").read_bytes()):
        weight = (np.frombuffer(stored["data"], np.uint16).astype(np.uint32) << 16).view(np.float32)
        tensors[name] = weight.reshape(stored["shape"]) * (1 + ("attn.qkv" in name))
    return json.loads((folder / "text_encoders/config.json").read_text()), tensors


@pytest.fixture
def encode(source, command, tmp_path):
    config = source[0]
    ids = [5, config["vision_start_token_id"], *[config["image_token_id"]] * 20, config["vision_end_token_id"], 7, 8]
    picture = np.random.default_rng(0).integers(0, 256, (128, 160, 3), dtype=np.uint8)
    save_file({"input_ids": np.array(ids), "image.0": picture}, tmp_path / "inputs.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"min_pixels": 1024}))

    def run(tensors, stage, *flags):
        save_file(tensors, tmp_path / "encoder.safetensors")
        case = {"family": "h3-text", "model": "encoder.safetensors", "order": [stage]}
        (tmp_path / "case.json").write_text(json.dumps(case))
        outcome = command("trace", tmp_path, "-o", tmp_path / "trace.safetensors", *flags)
        return load_file(tmp_path / "trace.safetensors")[stage] if outcome.status == 0 else outcome

    return run


@pytest.mark.parametrize("stage", ["vision.embeds", "prompt_embeds"])
def test_bf16_with_padded_heads_follows_float32(source, encode, device, stage):
    # Three blocks of roundings to 8 bits. The softmax scale of heads of 128 would give 0.4.
    assert (
        relative_error(encode(source[1], stage, "--dtype", "bf16", "--device", device), encode(source[1], stage))
        <= 0.04
    )


def test_an_int8_file_with_rotations_encodes_as_its_dequantised_weights_do(source, encode, device):
    h4 = 1 - 2 * np.eye(4, dtype=np.float32)[::-1]

    def rotate(weight):
        return (weight.reshape(-1, 16) @ np.kron(h4, h4) / 4).reshape(weight.shape)

    marker = json.dumps({"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 16}).encode()
    dense, int8 = dict(source[1]), dict(source[1])
    for name in [name for name in dense if name.endswith(("_proj.weight", "embed_tokens.weight"))]:
        rotated = rotate(dense[name])
        scale = np.abs(rotated).max(1, keepdims=True) / 127
        int8[name], int8[name + "_scale"] = (rotated / scale).round().astype(np.int8), scale
        int8[name.replace("weight", "comfy_quant")] = np.frombuffer(marker, np.uint8)
        dense[name] = rotate(int8[name] * scale)
    assert relative_error(encode(int8, "prompt_embeds", "--device", device), encode(dense, "prompt_embeds")) <= 1e-5


@pytest.mark.parametrize(
    ("name", "replacement", "words"),
    [
        ("model.layers.2.mlp.up_proj.weight", None, "is missing"),
        ("visual.merger.norm.bias", np.zeros(3), "needs [144]"),
        ("model.layers.1.self_attn.k_proj.weight", np.zeros((64, 64)), "needs [128, 64]"),
        ("model.layers.0.mlp.up_proj.bias", np.zeros(128), "is present"),
    ],
)
def test_a_tensor_that_is_missing_misshapen_or_unknown_is_named(source, encode, name, replacement, words):
    tensors = {key: value for key, value in (source[1] | {name: replacement}).items() if value is not None}
    assert encode(tensors, "prompt_embeds").refused(name, words)


@pytest.mark.parametrize("file", ["preprocessor_config.json", "processor_config.json"])
def test_the_processors_scale_mean_and_deviation_apply(source, encode, tmp_path, file):
    # (level / 100 - mean) / std is affine in the usual level / 127.5 - 1, so the patch embedding can do it instead.
    mean, std = np.array([1.0, 1.2, 1.5]), np.array([1.1, 2.0, 3.0])
    gain, offset = (values.reshape(3, 1, 1, 1) for values in (1.275 / std, (1.275 - mean) / std))
    weight, bias = (source[1][f"visual.patch_embed.proj.{name}"] for name in ("weight", "bias"))
    folded = {"weight": weight * gain, "bias": bias + (weight * offset).sum((1, 2, 3, 4))}
    folded = {f"visual.patch_embed.proj.{name}": values.astype(np.float32) for name, values in folded.items()}
    expected = encode(source[1] | folded, "vision.embeds")
    settings = {"do_resize": False, "rescale_factor": 0.01, "image_mean": list(mean), "image_std": list(std)}
    (tmp_path / file).write_text(json.dumps(settings if file.startswith("pre") else {"image_processor": settings}))
    assert relative_error(encode(source[1], "vision.embeds"), expected) <= 1e-5
