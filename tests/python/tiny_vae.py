"""Tiny diffusers VAEs of H3, and their checkpoints in every layout."""

import json
import re
from pathlib import Path
from typing import Any

import pytest

torch = pytest.importorskip("torch", reason="needs the [reference] extra")
diffusers = pytest.importorskip("diffusers", reason="needs the [reference] extra")
files = pytest.importorskip("safetensors.torch")

LAYOUTS = ("diffusers", "original", "comfy")
PIXEL_MEAN, PIXEL_DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
Tensors = dict[str, Any]

SMALL_VIDEO = {
    "latent_channels": 5,
    "block_out_channels": (32, 64, 32),
    "spatial_downsample_factors": (2, 2, 1),
    "temporal_downsample_factors": (2, 2, 1),
    "decoder_num_attention_heads": 4,
    "decoder_attention_head_dim": 16,
}

_ORIGINAL_NAMES = {
    r"down_blocks\.(\d+)\.resnets": r"down.\1.block",
    r"down_blocks\.(\d+)\.downsamplers\.0": r"down.\1.downsample",
    "conv_shortcut": "nin_shortcut",
    "proj_in": "x_embedder",
    r"to_q\.": "to_qkv.",
    r"to_out\.0": "to_out",
    r"net\.0\.proj": "w1",
    r"net\.2": "w2",
}


def _make(model_class: Any, **config: Any) -> Any:
    """The same model every time. No gain is 1 and no bias 0, so leaving one out shows."""
    torch.manual_seed(0)
    channels = config["latent_channels"]
    statistics = {"latents_mean": torch.randn(channels).tolist(), "latents_std": (torch.rand(channels) + 0.5).tolist()}
    model = model_class(**config, **statistics).requires_grad_(False)
    for name, weight in model.named_parameters():
        if name.endswith("weight_g"):
            weight.uniform_(0.3, 0.7)
        elif name.endswith("weight") and weight.ndim > 1:
            weight.normal_(0, weight[0].numel() ** -0.5)
        else:
            is_gain = name.endswith("weight") or (name.endswith("alpha") and weight.ndim == 3)
            weight.normal_(float(is_gain), 0.2)
        weight.copy_(weight.half())  # so that an F16 file holds the same model
    return model.eval()


def make_video(**config: Any) -> Any:
    return _make(diffusers.AutoencoderKLMiniMaxH3, decoder_num_layers=2, **config)


def make_audio() -> Any:
    return _make(
        diffusers.AutoencoderKLMiniMaxH3Audio,
        encoder_dim=3,
        encoder_rates=(2, 3, 5),
        latent_dim=48,
        latent_channels=4,  # a head's 6 channels are pooled in runs that overlap
        decoder_dim=24,
        decoder_rates=(5, 3, 2),
        decoder_kernel_sizes=(9, 7, 4),
    )


def statistics_of(model: Any) -> dict[str, list[float]]:
    return {key: list(model.config[key]) for key in ("latents_mean", "latents_std")}


def original_tensors(model: Any) -> Tensors:
    """The video VAE under MiniMax's names, with q, k and v interleaved by head and the gate first."""
    state = model.state_dict()
    tensors = {"decoder.mask_token": torch.zeros_like(state["decoder.register_tokens"][:, :1])}
    for name, weight in state.items():
        if ".to_k." in name or ".to_v." in name:
            continue
        if ".to_q." in name:
            parts = [state[name.replace("to_q", part)] for part in ("to_q", "to_k", "to_v")]
            heads = model.config.decoder_num_attention_heads
            weight = torch.stack([part.unflatten(0, (heads, -1)) for part in parts], 1).flatten(0, 2)
        if ".net.0." in name:
            weight = weight.roll(len(weight) // 2, 0)
        for theirs, ours in _ORIGINAL_NAMES.items():
            name = re.sub(theirs, ours, name)
        tensors[name] = weight
    return tensors


def _write_json(path: Path, document: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))


def _write_single_file(model: Any, path: Path, tensors: Tensors, header: dict[str, Any], key: str) -> Path:
    """Its tensors of statistics are rounded, so using them in place of the header's shows."""
    rounded = {name: torch.tensor(values).half() for name, values in statistics_of(model).items()}
    files.save_file(tensors | rounded, path, {key: json.dumps(header | statistics_of(model))})
    return path


def write_video(model: Any, folder: Path, layout: str, tensors: Tensors | None = None) -> Path:
    config = model.config
    if layout == "diffusers":
        model.save_pretrained(folder, max_shard_size="1MB")
        return folder
    source = {
        "z_channels": config.latent_channels,
        "space_down": config.spatial_downsample_factors,
        "time_down": config.temporal_downsample_factors,
        "vit_decoder_kwargs": {"dim_head": config.decoder_attention_head_dim, "num_layers": 2},
    }
    clips = {"vae_clip_length": config.clip_length, "vae_token_drop": config.token_drop}
    if layout == "original":
        _write_json(folder / "config.json", clips | statistics_of(model))
        _write_json(folder / "source" / "config.json", source)
        files.save_file(tensors or original_tensors(model), folder / "source" / "model.safetensors")
        return folder
    _write_json(folder / "config.json", source)
    tensors = tensors or {name: weight.half() for name, weight in original_tensors(model).items()}
    return _write_single_file(model, folder / "vae.safetensors", tensors, clips, "minimax_h3_video_vae")


def write_audio(model: Any, folder: Path, layout: str) -> Path:
    if layout == "diffusers":
        model.save_pretrained(folder)
        return folder
    tensors = dict(model.state_dict())
    kwargs = {"kwargs": {key: model.config[key] for key in ("encoder_rates", "decoder_rates")}}
    if layout == "original":
        _write_json(folder / "config.json", statistics_of(model))
        _write_json(folder / "metadata.json", {"metadata": kwargs})
        files.save_file(tensors, folder / "model.safetensors")
        return folder
    for name in [name.removesuffix("_v") for name in tensors if name.endswith("weight_v")]:
        tensors[name] = torch._weight_norm(tensors.pop(f"{name}_v"), tensors.pop(f"{name}_g"), 0)
    folder.mkdir()
    return _write_single_file(model, folder / "vae.safetensors", tensors, kwargs, "minimax_h3_audio_vae")


def _per_channel(model: Any, axes_after: int) -> list[Any]:
    return [torch.tensor(values).view(-1, *[1] * axes_after) for values in statistics_of(model).values()]


def decode_video(model: Any, latents: Any) -> Any:
    mean, deviation = _per_channel(model, 3)
    pixels = model.decode((latents * deviation + mean)[None]).sample[0].permute(1, 2, 3, 0)
    return (pixels * PIXEL_DEVIATION + PIXEL_MEAN).clamp(0, 1)


def encode_video(model: Any, frames: Any) -> tuple[Any, Any]:
    """The moments and the normalised mean."""
    mean, deviation = _per_channel(model, 3)
    posterior = model.encode(((frames - PIXEL_MEAN) / PIXEL_DEVIATION).permute(3, 0, 1, 2)[None]).latent_dist
    return posterior.parameters[0], (posterior.mean[0] - mean) / deviation


def decode_audio(model: Any, latents: Any) -> Any:
    mean, deviation = _per_channel(model, 1)
    return model.decode(latents * deviation + mean).sample[:, 0]


def encode_audio(model: Any, waveform: Any) -> Any:
    mean, deviation = _per_channel(model, 1)
    return (model.encode(waveform[:, None]).latent_dist.mean - mean) / deviation
