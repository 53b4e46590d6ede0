"""A tiny diffusers H3 model, its checkpoint in every layout, and its own way of running a case."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest

torch = pytest.importorskip("torch", reason="needs the [reference] extra")
diffusers = pytest.importorskip("diffusers", reason="needs the [reference] extra")
layout = pytest.importorskip("diffusers.modular_pipelines.minimax_h3.before_denoise", reason="needs H3 in diffusers")
files = pytest.importorskip("safetensors.torch")

HEADS, HEAD_DIM, HIDDEN, FFN, TEXT_WIDTH, TIME_WIDTH, BLOCKS = 2, 128, 128, 192, 48, 32, 2
PATCH = (1, 2, 2)
BLOCK_LAYERS = ("attn.qkv_proj", "attn.out_proj", "mlp.fc1", "mlp.fc2")
Tensors = dict[str, Any]

_RENAMED_STARTS = {
    "proj_in": "video_patch_proj",
    "audio_proj_in": "audio_patch_proj",
    "context_embedder": "condition_proj",
    "time_embedder.linear_1": "time_embedder.proj_in",
    "time_embedder.linear_2": "time_embedder.proj_out",
    "transformer_blocks": "blocks",
    "token_refiner.refiner_blocks": "token_refiner.blocks",
    "norm_out.norm": "final_layer.norm",
    "norm_out.linear": "final_layer.adaln_proj.linear",
    "proj_out": "final_layer.video_out",
    "audio_proj_out": "final_layer.audio_out",
}
_RENAMED_PARTS = {
    "to_q": "qkv_proj",
    "norm_q": "q_norm",
    "norm_k": "k_norm",
    "to_out.0": "out_proj",
    "ff.net.0.proj": "mlp.fc1",
    "ff.net.2": "mlp.fc2",
}


def make_model(text_width: int = TEXT_WIDTH) -> Any:
    """The same model every time. No gain is 1 and no bias 0, so leaving one out shows."""
    torch.manual_seed(0)
    model = diffusers.MiniMaxH3Transformer3DModel(
        num_attention_heads=HEADS,
        hidden_size=HIDDEN,
        num_layers=BLOCKS,
        num_refiner_layers=1,
        ffn_dim=FFN,
        text_dim=text_width,
        time_embed_hidden_dim=16,
        time_embed_dim=TIME_WIDTH,
    ).requires_grad_(False)
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            weight.normal_(0, weight.shape[1] ** -0.5)
        else:
            weight.normal_(0 if name.endswith("bias") else 1, 0.3)
    return model.eval()


def original_name(name: str) -> str:
    for theirs, ours in _RENAMED_STARTS.items():
        if name.startswith(theirs + "."):
            name = ours + name.removeprefix(theirs)
            break
    for theirs, ours in _RENAMED_PARTS.items():
        name = name.replace(theirs, ours)
    return name


def original_tensors(model: Any, *, interleaved: bool = False) -> Tensors:
    state = model.state_dict()
    tensors = {"rope.inv_freq": model.rope.inv_freq.clone()}
    for name, weight in state.items():
        if ".to_q." in name:
            bands = [state[name.replace("to_q", part)].view(HEADS, HEAD_DIM, -1) for part in ("to_q", "to_k", "to_v")]
            weight = torch.stack(bands, dim=int(interleaved)).flatten(0, 2)
        if ".ff.net.0." in name:
            weight = weight.roll(FFN, 0)
        if ".to_k." not in name and ".to_v." not in name:
            tensors[original_name(name)] = weight.clone()
    return tensors


def time_grid(model: Any) -> Any:
    return torch.nn.functional.silu(model.time_embedder(model.time_proj(torch.linspace(0, 1, 1025))))


def pruned_tensors(model: Any) -> Tensors:
    """AdaLN's input is a smooth curve, so its mean and eight principal axes carry it to about 1e-6."""
    grid = time_grid(model).double()
    mean = grid.mean(0)
    axes = torch.linalg.svd(grid - mean, full_matrices=False).Vh[:8].T
    tensors = {name: value for name, value in original_tensors(model).items() if "time_embedder" not in name}
    tensors["adaln_t_table"] = ((grid - mean) @ axes).float()
    for name in [name for name in tensors if name.endswith("adaln_proj.linear.weight")]:
        tensors[name.replace("weight", "bias")] += (tensors[name].double() @ mean).float()
        tensors[name] = (tensors[name].double() @ axes).float()
    return tensors


def save(tensors: Tensors, path: Path, metadata: dict[str, str] | None = None) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    files.save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, metadata)
    return path


def save_as(model: Any, kind: str, folder: Path) -> Path:
    if kind == "diffusers":
        model.save_pretrained(folder / kind, max_shard_size="2MB")
    elif kind == "original":
        save(original_tensors(model, interleaved=True), folder / kind / "model.safetensors")
        (folder / kind / "config.json").write_text(json.dumps({"_class_name": "MiniMaxH3DiTModel"}))
    else:
        tensors = pruned_tensors(model) if kind == "pruned" else original_tensors(model)
        prefix = "model.diffusion_model." * (kind == "prefixed")
        return save({prefix + name: tensor for name, tensor in tensors.items()}, folder / f"{kind}.safetensors")
    return folder / kind


@dataclass
class Case:
    """Inputs that diffusers and `halfbyte trace` both run. Conditions are (kind, video size, audio steps)."""

    conditions: Sequence[tuple[str, tuple[int, int, int] | None, int]] = ()
    size: tuple[int, int, int] = (7, 4, 6)
    inputs: Tensors = field(init=False)

    def __post_init__(self) -> None:
        generator = torch.Generator().manual_seed(1)

        def draw(*shape: int) -> Any:
            return torch.randn(shape, generator=generator)

        self.inputs = {"video": draw(1, 24, *self.size), "audio": draw(1, 32, 2, 5), "text": draw(1, 6, TEXT_WIDTH)}
        self.inputs["text_tags"] = torch.tensor([1, 0, 0, 1, 1, 1])
        for index, (_, size, steps) in enumerate(self.conditions):
            if size:
                self.inputs[f"cond.{index}.video"] = draw(1, 24, *size)
            if steps:
                self.inputs[f"cond.{index}.audio"] = draw(1, 32, 2, steps)

    def trace(self, command: Any, folder: Path, model: Path, order: list[str], *flags: str, **options: Any) -> Tensors:
        save(self.inputs, folder / "case" / "inputs.safetensors")
        options["conditions"] = [kind for kind, _, _ in self.conditions]
        description = {"family": "h3", "model": str(model), "order": order, "options": options}
        (folder / "case" / "case.json").write_text(json.dumps(description))
        command("trace", folder / "case", "-o", folder / "trace.safetensors", "--json", *flags).json()
        return {name: tensor.clone() for name, tensor in files.load_file(folder / "trace.safetensors").items()}

    def our_velocity(self, command: Any, folder: Path, model: Path, *flags: str, **options: Any) -> Any:
        order = ["velocity.video", "velocity.audio"]
        stages = self.trace(command, folder, model, order, *flags, kind="forward", sigma=0.8, **options)
        return joined(*(stages[name] for name in order))

    def their_velocity(self, model: Any) -> Any:
        """At the video's sigma of 0.8, where shifts of 12 and 3 put the audio's at 0.5."""
        rows = self.call(model, video_rows(self.inputs["video"]), audio_rows(self.inputs["audio"]), 0.2, 0.5)
        return torch.cat([part.flatten() for part in rows])

    def call(self, model: Any, video: Any, audio: Any, video_time: float, audio_time: float) -> tuple[Any, Any]:
        videos, audios = (
            [value for name, value in self.inputs.items() if name.endswith(stream) and "cond" in name]
            for stream in ("video", "audio")
        )
        audios = [audio_rows(latents) for latents in audios]
        positions, tags, in_video, in_audio, in_text, fixed_video, fixed_audio = self._pack(videos, audios)
        times, time_indices = layout.MiniMaxH3SetTimestepsStep.build_row_timesteps(
            in_video,
            in_audio,
            fixed_video,
            fixed_audio,
            len(in_text),
            video_time,
            audio_time,
            max(video_time, 0.999),
            1.0,
        )
        all_video = torch.cat([*map(video_rows, videos), video])[None]
        all_audio = torch.cat([*audios, audio])[None]
        with torch.set_grad_enabled(video.requires_grad):
            out = model(
                all_video,
                all_audio,
                self.inputs["text"],
                times,
                time_indices,
                tags,
                positions,
                in_video,
                in_audio,
                in_text,
            )
        return out.sample[0, fixed_video:], out.audio_sample[0, fixed_audio:]

    def _pack(self, videos: list[Any], audios: list[Any]) -> Any:
        kinds = tuple(kind for kind, _, _ in self.conditions)
        target = (*self.size, self.inputs["audio"].shape[-1], PATCH, 2, 2, 0)
        if set(kinds) <= {"first", "last"}:
            return layout.MiniMaxH3PrepareLayoutStep.build_packed_sequence(self.inputs["text_tags"], *target, kinds)
        references = [SimpleNamespace(kind=kind, has_audio=steps > 0) for kind, _, steps in self.conditions]
        pack = layout.MiniMaxH3Ref2VAPrepareLayoutStep.build_ref2va_packed_sequence
        return pack(self.inputs["text_tags"], references, videos, audios, *target)


def video_rows(latents: Any) -> Any:
    return layout.patchify_video_latents(latents, PATCH)


def audio_rows(latents: Any) -> Any:
    return latents[0].flatten(1).T


def joined(video: Any, audio: Any) -> Any:
    return torch.cat([video_rows(video).flatten(), audio_rows(audio).flatten()])


def distance(actual: Any, expected: Any) -> float:
    actual, expected = torch.as_tensor(actual).double(), torch.as_tensor(expected).double()
    return float((actual - expected).norm() / expected.norm())
