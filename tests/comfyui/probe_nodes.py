"""Nodes that tests and benchmarks install in ComfyUI: stand-ins for its encoders, other packs' patches, and reports."""

import gc
import json
import logging
import time
import zlib
from itertools import pairwise
from pathlib import Path
from unittest import mock

import comfy.model_management as memory
import comfy.nested_tensor
import comfy.sampler_helpers
import comfy.weight_adapter
import folder_paths
import psutil
import torch
from comfy.ldm.minimax import model as h3
from comfy.patcher_extension import WrappersMP
from safetensors.torch import load_file, save_file

import halfbyte

NOTES = {}  # what patches have seen since the last report


def draw(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


class Encoder:
    """Passes for the text encoder and for both VAEs, with random results of the right shapes."""

    def __init__(self, width):
        self.width = width

    def tokenize(self, prompt, images=(), minimax_ref_items=()):
        return prompt, 2 * len(images or minimax_ref_items)

    def encode_from_tokens_scheduled(self, tokens):
        prompt, picture_tokens = tokens
        tags = torch.tensor([1] + [0] * picture_tokens + [1] * (len(prompt) - 1))
        return [[draw(1, len(tags), self.width, seed=zlib.crc32(prompt.encode())), {"minimax_token_tags": tags}]]

    def encode(self, values):
        if values.ndim == 3:
            return draw(1, 32, 2, values.shape[1] // 800)
        frames, height, width, _ = values.shape
        return draw(1, 24, 1 if frames == 1 else 2 + 5 * (frames // 17), height // 16, width // 16)


def around_block(model, index, patch):
    model.set_model_patch_replace(patch, "dit", "double_block", index)


def around_sampler(model, wrapper):
    model.add_wrapper(WrappersMP.SAMPLER_SAMPLE, wrapper)


def engine_of(model):
    return model.model.diffusion_model.engine.model


def control(model):
    """As H3's ControlNet: a block of its own reads the first block's input, and adds to that block's output."""
    stock = model.model.diffusion_model
    torch.manual_seed(0)
    sizes = (stock.hidden_size, 1, 128, 64, stock.blocks[0].adaln_proj.linear.in_features, 1e-5, 1e-5)
    block = h3.DiTBlock(*sizes, apply_silu=not stock.use_adaln_curves, operations=torch.nn).requires_grad_(False)

    def patch(given, others):
        before = given["img"].clone()
        out = others["original_block"](given)
        block.to(before)
        timing = (given["t_emb"].to(before.dtype), given["mod_segments"], given["rope_freqs"])
        out["img"].add_(block(before, *timing, transformer_options=given["transformer_options"]), alpha=0.3)
        return out

    around_block(model, 0, patch)


def blend(model):
    """Runs the last block on other rows, and reads its own afterwards."""

    def patch(given, others):
        return {"img": others["original_block"](given | {"img": given["img"] * 0.5})["img"] + given["img"]}

    around_block(model, 1, patch)


def wait_for_interrupt(model):
    def first(given, others):
        logging.info("probe: waiting for an interrupt")
        while not memory.processing_interrupted():
            time.sleep(0.01)
        return others["original_block"](given)

    around_block(model, 0, first)
    around_block(model, 1, lambda given, others: NOTES.update(ran_on=True) or others["original_block"](given))


def squeeze(model):
    """What ComfyUI does when another model needs room. It sets no budget on a CPU."""

    def wrapper(executor, guider, *args):
        loaded = next(one for one in memory.current_loaded_models if one.model is guider.model_patcher)
        NOTES["before"] = loaded.model_loaded_memory()
        loaded.model_unload(NOTES["before"] // 4)
        result = executor(guider, *args)
        NOTES["during"] = engine_of(guider.model_patcher).memory()
        return result

    around_sampler(model, wrapper)


def starve(model):
    """What ComfyUI does when a run's reserve leaves no room for the weights that are loaded already."""

    def wrapper(executor, guider, *args):
        loaded = next(one for one in memory.current_loaded_models if one.model is guider.model_patcher)
        loaded.model_use_more_vram(-loaded.model_loaded_memory())
        result = executor(guider, *args)
        NOTES["during"] = engine_of(guider.model_patcher).memory()
        return result

    around_sampler(model, wrapper)


def watch_loads(model):
    engine = engine_of(model)

    def place(limit):
        NOTES.setdefault("resident_before_load", []).append(engine.memory()["resident_blocks"])
        type(engine).place(engine, limit)

    engine.place = place


def watch_steps(model):
    """Which step the engine is told that each call is. Sol keeps the first fifth dense."""

    def wrapper(executor, *args):
        usual = halfbyte.Velocity.__call__

        def call(*given, **options):
            NOTES.setdefault("steps", []).append(options["step"])
            return usual(*given, **options)

        with mock.patch.object(halfbyte.Velocity, "__call__", call):
            return executor(*args)

    around_sampler(model, wrapper)


def watch_reserve(model):
    def wrapper(executor, patcher, shape, conds, **options):
        NOTES["reserve"] = comfy.sampler_helpers.estimate_memory(patcher, shape, conds)[1]
        return executor(patcher, shape, conds, **options)

    def after(executor, guider, *args):
        result = executor(guider, *args)
        NOTES["during"] = engine_of(guider.model_patcher).memory()
        return result

    model.add_wrapper(WrappersMP.PREPARE_SAMPLING, wrapper)
    around_sampler(model, after)


def timer(model):
    """From each step's callback to the next, so with all that ComfyUI does between model calls."""

    def wrapper(executor, guider, sigmas, extra, callback, *args):
        ends = []

        def timed(*given):
            if guider.model_patcher.load_device.type == "cuda":
                torch.cuda.synchronize()
            ends.append(time.perf_counter())
            return callback(*given)

        result = executor(guider, sigmas, extra, timed, *args)
        NOTES["step_seconds"] = [end - start for start, end in pairwise(ends)]
        return result

    around_sampler(model, wrapper)


def kitchen_sol(model):
    """Stands in for the sparse attention node of later versions, with its kernel and with halfbyte's tau."""
    import comfy_kitchen

    def override(dense, q, k, v, *args, **kwargs):
        if q.shape[2] < 12288:
            return dense(q, k, v, *args, **kwargs)
        prefix = [0, 9]  # blocks before the default clip's video
        heads = (part.transpose(1, 2) for part in (q, k, v))
        return comfy_kitchen.sol_attn(*heads, tau=1.0, sink_blocks=prefix, sink_q=prefix).flatten(2)

    model.model_options["transformer_options"]["optimized_attention_override"] = override


class SparseAttnPatch:
    """Has the name and the fields of the settings of that node."""

    def __init__(self, vsa, tau=1.3, first_sigma=0.95):
        self.vsa, self.topk_ratio, self.tau, self.dense_blocks = vsa, 0.4 * vsa, tau, set()
        self._first_sigma = first_sigma

    def dense_reason(self, options, tokens, block):
        return "too early" if options["sigmas"][0] > self._first_sigma else None


def sparse_node(model, **settings):
    options, patch = model.model_options["transformer_options"], SparseAttnPatch(**settings)
    previous = options.get("optimized_attention_override")
    options["optimized_attention_override"] = lambda: (patch, previous)
    around_block(model, 0, lambda: patch)


def thirds(model):
    """As packs that load diffusers' q, k and v."""
    key = "diffusion_model.blocks.0.attn.qkv_proj.weight"
    rows, inputs = model.model.state_dict()[key].shape
    for part in (0, 2):
        factors = (draw(rows // 3, 4, seed=part) / 8, draw(4, inputs) / 8, None, None, None, None)
        model.add_patches({(key, (0, part * rows // 3, rows // 3)): comfy.weight_adapter.LoRAAdapter(set(), factors)})


def foreign_attention(dense, *args, **kwargs):
    return dense(*args, **kwargs)


def other_rope(given, others):
    return others["original_block"](given | {"rope_freqs": given["rope_freqs"] * 2})


def new_keyword(executor, *args, **kwargs):
    return executor(*args, **kwargs, unheard_of=1)


PATCHES = {
    patch.__name__: patch
    for patch in (
        control,
        blend,
        wait_for_interrupt,
        squeeze,
        starve,
        watch_loads,
        watch_steps,
        watch_reserve,
        timer,
        kitchen_sol,
        thirds,
    )
} | {
    "attention": lambda model: model.model_options["transformer_options"].update(
        optimized_attention_override=foreign_attention
    ),
    "vsa node": lambda model: sparse_node(model, vsa=True),
    "sol node": lambda model: sparse_node(model, vsa=False),
    "sol node like kitchen_sol": lambda model: sparse_node(model, vsa=False, tau=1.0, first_sigma=1),
    "rope": lambda model: around_block(model, 1, other_rope),
    "attn1": lambda model: model.set_model_attn1_patch(foreign_attention),
    "object": lambda model: model.add_object_patch("diffusion_model.blocks.1.mlp.forward", foreign_attention),
    "weight wrapper": lambda model: model.add_weight_wrapper("diffusion_model.blocks.0.mlp.fc1.weight", torch.neg),
    "keyword": lambda model: model.add_wrapper(WrappersMP.DIFFUSION_MODEL, new_keyword),
}


def make_encoder(width):
    return (Encoder(width),) * 2


def patch_model(model, patch):
    PATCHES[patch](clone := model.clone())
    return (clone,)


def set_values(conditioning, values):
    return ([[text, others | json.loads(values)] for text, others in conditioning],)


def call_once(model, file, sigma, next_sigma):
    """On a file's `video`, `audio`, `text` and `text_tags`, with its masks as later versions of ComfyUI pass them."""
    memory.load_models_gpu([model])
    given = {name: tensor.to(model.load_device) for name, tensor in load_file(file).items()}
    sigmas = torch.tensor([sigma, next_sigma], device=model.load_device)
    options = model.model_options["transformer_options"] | {"sample_sigmas": sigmas}
    arguments = ([given.pop("video"), given.pop("audio")], sigmas[:1] * 1000, given.pop("text"), options)
    streams = model.model.diffusion_model(*arguments, {"text_token_tags": given.pop("text_tags")}, **given)
    model.cleanup()
    return ({"samples": comfy.nested_tensor.NestedTensor(streams)},)


def report(name, latent=None, model=None, reserved_bytes=None):
    if model is not None:
        gc.collect()
    found = {**NOTES, "host_bytes": psutil.Process().memory_info().rss}
    NOTES.clear()
    if latent is not None:
        found["latents"] = str(Path(folder_paths.get_output_directory(), f"{name}.safetensors"))
        Path(found["latents"]).parent.mkdir(exist_ok=True)
        streams = dict(zip(("video", "audio"), latent["samples"].unbind(), strict=True))
        save_file({key: stream.contiguous().cpu() for key, stream in streams.items()}, found["latents"])
    if model is not None:
        found |= engine_of(model).memory() | {"size": model.model_size(), "loaded": model.loaded_size()}
    if memory.get_torch_device().type == "cuda":
        memory.soft_empty_cache()
        free, total = torch.cuda.mem_get_info()
        found |= {"gpu_bytes": total - free, "gpu_total_bytes": total}
    if reserved_bytes is not None:
        memory.EXTRA_RESERVED_VRAM = reserved_bytes  # as --reserve-vram
    return {"ui": {"report": [found]}}


def node(function, outputs, optional=None, **required):
    inputs = {"required": required, "optional": optional or {}}
    inputs = {group: {name: (kind,) for name, kind in kinds.items()} for group, kinds in inputs.items()}
    members = {"INPUT_TYPES": classmethod(lambda _: inputs), "FUNCTION": "run", "run": staticmethod(function)}
    return type(function.__name__, (), members | {"RETURN_TYPES": outputs, "OUTPUT_NODE": not outputs})


NODE_CLASS_MAPPINGS = {
    "ProbeEncoder": node(make_encoder, ("CLIP", "VAE"), width="INT"),
    "ProbePatch": node(patch_model, ("MODEL",), model="MODEL", patch="STRING"),
    "ProbeSet": node(set_values, ("CONDITIONING",), conditioning="CONDITIONING", values="STRING"),
    "ProbeCall": node(call_once, ("LATENT",), model="MODEL", file="STRING", sigma="FLOAT", next_sigma="FLOAT"),
    "ProbeReport": node(report, (), {"latent": "LATENT", "model": "MODEL", "reserved_bytes": "INT"}, name="STRING"),
}
