"""The jobs of `breadth.py` on H3's denoiser."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from breadth_floors import DenoiserFloors, Machine
from breadth_inputs import Inputs, as_flags, clip_options
from breadth_sheet import Sheet, require_same
from checks import relative_error, require
from common import run_command
from h3_torch import sequence
from safetensors.torch import load_file

import halfbyte

sys.path.append(str(Path(__file__).parents[1] / "tests" / "comfyui"))
from comfy_server import Node, Server, loader, sampled, stock_loader, with_lora

STEPS = 2
TEXT_ROWS = 100  # the default of `sample`
AUDIO_CHANNELS, VIDEO_CHANNELS = 32, 96


def rows_of(inputs: Inputs) -> int:
    return len(sequence(*inputs.size.clip, TEXT_ROWS)["position_ids"])


def time_sampling(sheet: Sheet, machine: Machine, inputs: Inputs) -> None:
    path, lora, options = inputs.denoiser(), inputs.h3_lora(), clip_options(inputs.size.clip) | {"steps": STEPS}
    sampling = STEPS * DenoiserFloors(machine, path).step(rows_of(inputs))
    whole = machine.start + machine.load(path) + sampling
    outputs = [inputs.outputs / f"{name}.safetensors" for name in ("command", "example", "adapted")]
    command = partial(run_command, "sample", path, *as_flags(**options), "-o")
    sheet.time("sample", "command", partial(command, outputs[0]), whole)
    sheet.time("sample", "C++", partial(inputs.run_example, "sample", path, outputs[1], *options.values()), whole)
    sheet.time(
        "sample with a LoRA", "command", partial(command, outputs[2], "--lora", lora), whole + machine.load(lora)
    )

    model = halfbyte.load(path)
    sample = partial(model.sample, **options)
    sheet.time("load and sample", "Python", sample, machine.load(path) + sampling)
    plain = sheet.time("sample", "Python", sample, sampling)
    sheet.time("sample with Sol", "Python", partial(sample, sparse="sol"), sampling)
    sheet.time(
        "add a LoRA and sample", "Python", lambda: model.load_lora(lora) and sample(), machine.load(lora) + sampling
    )
    adapted = sheet.time("sample with a LoRA", "Python", sample, sampling)
    for output, result in zip(outputs, (plain, plain, adapted), strict=True):
        require_same("a clip", load_file(output)["video"].numpy().tobytes(), result["video"].tobytes())


def diffusers_arguments(inputs: Inputs, model: Any) -> list[torch.Tensor]:
    packed = sequence(*inputs.size.clip, TEXT_ROWS)
    text, audio, video = (torch.arange(start, stop) for start, stop, _ in packed["segments"])
    entries = torch.cat([torch.full((stop - start,), entry) for start, stop, entry in packed["segments"]])
    widths = ((video, VIDEO_CHANNELS), (audio, AUDIO_CHANNELS), (text, model.config.text_dim))
    values = [torch.randn(1, len(rows), width, dtype=model.dtype) for rows, width in widths]
    places = [torch.tensor(packed["timesteps"]), entries // 3, entries % 3, packed["position_ids"], video, audio, text]
    return [tensor.to(model.device) for tensor in (*values, *places)]


@torch.no_grad()
def time_diffusers(sheet: Sheet, machine: Machine, inputs: Inputs) -> None:
    from diffusers import MiniMaxH3Transformer3DModel

    import halfbyte.torch

    path = inputs.denoiser()
    step = DenoiserFloors(machine, path).step(rows_of(inputs))
    load = partial(halfbyte.torch.load, path, device=machine.device)
    model: MiniMaxH3Transformer3DModel = sheet.time("load H3", "PyTorch", load, machine.load(path))
    call = partial(model, *diffusers_arguments(inputs, model))
    sheet.time("the first step", "PyTorch", call, step)
    velocity = sheet.time("a step", "PyTorch", call, step).sample
    with model.transformer_blocks[0].register_forward_hook(lambda *_: None):
        layered = sheet.time("a step, layer by layer", "PyTorch", call, step).sample
    require(relative_error(velocity, layered), 0.1, "the engine")


def time_comfyui(sheet: Sheet, machine: Machine, inputs: Inputs) -> None:
    """The peer is ComfyUI's own loader on the same file."""
    if not inputs.comfyui:
        print("no ComfyUI was named")
        return
    path, lora = inputs.denoiser(), inputs.h3_lora()
    encoder = Node("ProbeEncoder", width=halfbyte.load(path, device="cpu").info["text_width"])
    sides = dict(zip(("width", "height", "length"), inputs.size.clip, strict=True))
    clip = Node("MiniMaxH3ImageToVideo", clip=encoder, vae=encoder[1], prompt="a" * TEXT_ROWS, **sides)
    flags = ["--cpu"] * (machine.device == "cpu")
    with (
        Server(inputs.comfyui, inputs.outputs / "ours", *flags) as ours,
        Server(inputs.comfyui, inputs.outputs / "stock", *flags) as stock,
    ):
        for server in (ours, stock):
            (server.base / "models/diffusion_models" / path.name).symlink_to(path)
            (server.base / "models/loras" / lora.name).symlink_to(lora)

        def race(job: str, seed: int, strength: float = 0) -> None:
            def run(server: Server, model: Node) -> torch.Tensor:
                adapted = with_lora(model, lora.name, strength) if strength else model
                return load_file(server.run(sampled(adapted, clip, steps=STEPS, seed=seed))["latents"])["video"]

            work, their_work = partial(run, ours, loader(path.name)), partial(run, stock, stock_loader(path.name))
            clips = sheet.race(job, "ComfyUI", work, "its own loader", their_work)
            if not strength:  # ComfyUI merges a LoRA and rounds the weights again
                require(relative_error(*clips), 0.1, "the node")

        race("load and sample", 1)
        race("sample", 2)
        race("add a LoRA and sample", 2, 1)
        race("change its strength", 2, 0.5)
