"""H3's VAEs against diffusers, in every layout, and what they say about broken files."""

import copy
import json
import runpy
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import tiny_vae
from tiny_language import edit_json, relative_error, write_case
from tiny_vae import LAYOUTS, SMALL_VIDEO, files, torch

TILES = {"tile_size": 16, "tile_overlap": 4}
BOUND = 1e-5  # float32 sums in another order, through some twenty layers
BLOCK = "decoder.transformer_blocks.1"


def small_video(**changes):
    model = tiny_vae.make_video(**SMALL_VIDEO | changes)
    model.enable_tiling(16, 16, 4, 4)
    return model


@pytest.fixture(scope="module")
def video():
    return small_video()


@pytest.fixture(scope="module")
def audio():
    return tiny_vae.make_audio()


@pytest.fixture
def attempt(tmp_path, command):
    def run(part, model, op, order=("frames",), device="cpu", tiles=TILES, **inputs):
        case = {"family": f"h3-{part}-vae", "model": str(model), "order": order, "options": {"op": op} | tiles}
        write_case(tmp_path / "case", case, **{name: values.numpy() for name, values in inputs.items()})
        return command("trace", tmp_path / "case", "-o", tmp_path / "trace.safetensors", "--device", device)

    return run


@pytest.fixture
def traced(tmp_path, attempt, device):
    def run(part, model, op, order, **inputs):
        outcome = attempt(part, model, op, order, device, **inputs)
        assert outcome.status == 0, outcome.stderr
        stages = load_file(tmp_path / "trace.safetensors")
        return [stages[name] for name in order]

    return run


@pytest.mark.parametrize(
    ("layout", "size"),
    [
        ("diffusers", (17, 5, 11)),  # three chunks, and overlaps of 3 and of 2 and 1 latents
        ("original", (9, 8, 3)),  # it ends inside a chunk, and is narrower than a tile
        ("comfy", (11, 7, 7)),  # it ends on a clip's short first latent
        ("comfy", (3, 1, 1)),
    ],
)
def test_video_decodes_as_in_diffusers(tmp_path, traced, video, layout, size):
    latents = torch.randn(5, *size)
    path = tiny_vae.write_video(video, tmp_path / "model", layout)
    [frames] = traced("video", path, "decode", ["frames"], latents=latents)
    assert relative_error(frames, tiny_vae.decode_video(video, latents)) <= BOUND


@pytest.mark.parametrize("layout", LAYOUTS)
def test_images_and_clips_encode_as_in_diffusers(tmp_path, traced, video, layout):
    frames = {"diffusers": 18, "original": 17, "comfy": 2}[layout]
    image, clip = torch.randint(256, (1, 20, 32, 3), dtype=torch.uint8), torch.rand(frames, 8, 20, 3)
    order = [f"{name}.{stage}" for name in ("image", "clip") for stage in ("moments", "latents")]
    path = tiny_vae.write_video(video, tmp_path / "model", layout)
    expected = [*tiny_vae.encode_video(video, image / 255), *tiny_vae.encode_video(video, clip)]
    for ours, theirs in zip(traced("video", path, "encode", order, image=image, clip=clip), expected, strict=True):
        assert relative_error(ours, theirs) <= BOUND


@pytest.mark.parametrize(("clip_length", "token_drop"), [(8, 0), (10, 1)])
def test_other_clip_lengths_are_read_from_the_header(tmp_path, traced, clip_length, token_drop):
    model, latents = small_video(clip_length=clip_length, token_drop=token_drop), torch.randn(5, 7, 2, 2)
    path = tiny_vae.write_video(model, tmp_path / "model", "comfy")
    [frames] = traced("video", path, "decode", ["frames"], latents=latents)
    assert relative_error(frames, tiny_vae.decode_video(model, latents)) <= BOUND


def test_rotated_int8_blocks_decode_as_their_dequantised_weights(tmp_path, traced, video):
    four = 1 - 2 * torch.eye(4).flip(0).contiguous()
    rotation = torch.kron(four, four) / 4

    def quantize(weight):
        rotated = (weight.unflatten(1, (-1, 16)) @ rotation).flatten(1)
        scales = rotated.abs().amax(1, keepdim=True) / 127
        return (rotated / scales).round().to(torch.int8), scales

    def is_quantized(name, weight):
        return "transformer_blocks" in name and weight.ndim == 2

    tensors = tiny_vae.original_tensors(video)
    marker = json.dumps({"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 16}).encode()
    for name in [name for name, weight in tensors.items() if is_quantized(name, weight)]:
        tensors[name], tensors[f"{name}_scale"] = quantize(tensors[name])
        tensors[name.replace("weight", "comfy_quant")] = torch.tensor(list(marker), dtype=torch.uint8)
    rounded = copy.deepcopy(video)
    for name, weight in rounded.named_parameters():
        if is_quantized(name, weight):
            weight.copy_((torch.mul(*quantize(weight)).unflatten(1, (-1, 16)) @ rotation).flatten(1))
    latents = torch.randn(5, 7, 3, 6)
    path = tiny_vae.write_video(video, tmp_path / "model", "comfy", tensors)
    [frames] = traced("video", path, "decode", ["frames"], latents=latents)
    assert relative_error(frames, tiny_vae.decode_video(rounded, latents)) <= BOUND


def test_a_file_alone_has_the_released_ratios_and_tiles_and_the_benchmarks_peer_agrees(tmp_path, traced):
    model = tiny_vae.make_video(latent_channels=24, block_out_channels=(32,) * 6, decoder_num_attention_heads=1)
    tensors = tiny_vae.original_tensors(model)
    tensors |= {name: torch.tensor(values) for name, values in tiny_vae.statistics_of(model).items()}
    files.save_file(tensors, tmp_path / "vae.safetensors")
    peers = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "vae_torch.py"))
    for shape in [(1, 32, 288, 3), (22, 32, 32, 3)]:
        pixels = torch.randint(256, shape, dtype=torch.uint8)
        moments = peers["TorchEncoder"](tensors, torch.float32).moments(pixels, 2)
        assert relative_error(moments, tiny_vae.encode_video(model, pixels / 255)[0]) <= BOUND
    peer = peers["TorchDecoder"]
    for size in [(12, 1, 30), (7, 17, 17)]:
        latents = torch.randn(24, *size)
        expected = tiny_vae.decode_video(model, latents)
        [frames] = traced("video", tmp_path / "vae.safetensors", "decode", ["frames"], tiles={}, latents=latents)
        assert relative_error(frames, expected) <= BOUND
        assert relative_error(torch.cat(list(peer(tensors, torch.float32).decode(latents, 2))), expected) <= BOUND


@pytest.mark.parametrize(("layout", "tracks", "length"), [("diffusers", 2, 7), ("original", 1, 1), ("comfy", 3, 4)])
def test_audio_decodes_and_encodes_as_in_diffusers(tmp_path, traced, audio, layout, tracks, length):
    path = tiny_vae.write_audio(audio, tmp_path / "model", layout)
    latents, waveform = 8 * torch.randn(tracks, 4, length), torch.randn(tracks, 30 * length + 7)
    [decoded] = traced("audio", path, "decode", ["waveform"], latents=latents)
    assert relative_error(decoded, tiny_vae.decode_audio(audio, latents)) <= BOUND
    [encoded] = traced("audio", path, "encode", ["latents"], waveform=waveform)
    assert relative_error(encoded, tiny_vae.encode_audio(audio, waveform)) <= BOUND


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({f"{BLOCK}.scale2": None}, [f"{BLOCK}.scale2", "missing"]),
        ({f"{BLOCK}.ff.w2.bias": None}, [f"{BLOCK}.ff.w2.bias", "missing"]),
        ({f"{BLOCK}.ff.w2.weight": torch.ones(64, 8)}, [f"{BLOCK}.ff.w2.weight", "[64, 8]", "[64, 256]"]),
        ({f"{BLOCK}.norm1.weight": torch.ones(64, dtype=torch.int32)}, [f"{BLOCK}.norm1.weight", "I32"]),
        ({f"{BLOCK}.scale1": torch.full([64], torch.nan)}, [f"{BLOCK}.scale1", "NaN"]),
        ({f"{BLOCK}.attn.norm_q.weight": torch.ones(16)}, [f"{BLOCK}.attn.norm_q.weight", "no tensor of"]),
        ({"decoder.proj_out.weight": torch.ones(48, 64), "decoder.proj_out.bias": None}, ["single-image"]),
        ({"decoder.proj_out.weight": torch.ones(768, 64), "decoder.proj_out.bias": None}, ["12 channels"]),
        ({"decoder.blocks.0.scale1": torch.ones(64)}, ["windowed"]),
    ],
)
def test_a_broken_or_foreign_video_vae_is_refused_by_name(tmp_path, attempt, video, changes, words):
    tensors = {name: value for name, value in (tiny_vae.original_tensors(video) | changes).items() if value is not None}
    path = tiny_vae.write_video(video, tmp_path / "model", "comfy", tensors)
    assert attempt("video", path, "decode", latents=torch.ones(5, 7, 1, 1)).refused("vae.safetensors", *words)


@pytest.mark.parametrize(
    ("part", "changes", "words"),
    [
        ("video", {"latents_mean": None}, ["latents_mean", "config.json"]),
        ("video", {"latents_std": [1, 2]}, ["latents_std", "2 values", "5 channels"]),
        ("video", {"latents_std": [0] * 5}, ["latents_std", "positive"]),
        ("video", {"decoder_num_layers": 3}, ["transformer_blocks.2", "missing"]),
        ("video", {"decoder_num_layers": 1}, ["transformer_blocks.1", "no tensor of"]),
        ("video", {"decoder_attention_head_dim": 0}, ["decoder_attention_head_dim", "is 0"]),
        ("video", {"decoder_rope_dim_ratio": 0.5}, ["RoPE"]),
        ("video", {"token_drop": 5}, ["token_drop", "5 latents"]),
        ("video", {"spatial_padding_mode": "zeros"}, ["spatial_padding_mode", "reflect"]),
        ("video", {"temporal_downsample_factors": [2, 2]}, ["[2, 2] in time"]),
        ("audio", {"decoder_rates": [5, 3, 3]}, ["[5, 3, 3]", "[2, 3, 5]"]),
        ("audio", {"decoder_rates": [5, 2, 3]}, ["decoder.ups.1.0", "7 taps"]),
        ("audio", {"resblock_kernel_sizes": [3, 7, 9]}, ["resblocks.2.convs1.0.weight_v", "[12, 12, 9]"]),
    ],
)
def test_a_wrong_config_is_refused_by_name(tmp_path, attempt, request, part, changes, words):
    request.getfixturevalue(part).save_pretrained(tmp_path / "model")
    edit_json(tmp_path / "model" / "config.json", **changes)
    latents = torch.ones(5, 7, 1, 1) if part == "video" else torch.ones(2, 4, 1)
    assert attempt(part, tmp_path / "model", "decode", latents=latents).refused(*words)


def test_each_half_needs_only_its_own_tensors(tmp_path, attempt, video):
    tensors = {name: value for name, value in tiny_vae.original_tensors(video).items() if "encoder." not in name}
    path = tiny_vae.write_video(video, tmp_path / "model", "original", tensors)
    assert attempt("video", path, "decode", latents=torch.ones(5, 7, 1, 1)).status == 0
    assert attempt("video", path, "encode", image=torch.ones(1, 8, 8, 3)).refused("video encoder", "conv_in.weight")


def test_wrong_inputs_and_the_other_vae_are_refused(tmp_path, attempt, video, audio):
    pictures = tiny_vae.write_video(video, tmp_path / "video", "comfy")
    sound = tiny_vae.write_audio(audio, tmp_path / "audio", "comfy")
    assert attempt("video", pictures, "decode", latents=torch.ones(4, 7, 1, 1)).refused("[4, 7, 1, 1]", "[5, frames")
    assert attempt("video", pictures, "decode", latents=torch.full([5, 7, 1, 1], torch.inf)).refused("infinite")
    assert attempt("video", pictures, "encode", image=torch.ones(1, 8, 10, 3)).refused("10x8", "multiples of 4")
    assert attempt("video", pictures, "encode", image=torch.ones(1, 4, 8, 3)).refused("8x4", "at least 8")
    assert attempt("video", pictures, "decode", tiles={"tile_size": 6}, latents=torch.ones(1)).refused("tiles of 6")
    assert attempt("audio", sound, "decode", latents=torch.ones(2, 5, 1)).refused("[2, 5, 1]", "[tracks, 4")
    assert attempt("audio", sound, "encode", waveform=torch.ones(2, 0)).refused("[2, 0]")
    assert attempt("video", sound, "decode", latents=torch.ones(1)).refused("not H3's video VAE")
    assert attempt("audio", pictures, "decode", latents=torch.ones(1)).refused("not H3's audio VAE")
