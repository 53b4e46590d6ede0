"""halfbyte's loader against ComfyUI's own, in a real server on the CPU, in float32.

HALFBYTE_COMFYUI names ComfyUI's folder, and this Python needs its requirements.
"""

import asyncio
import io
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

if not os.environ.get("HALFBYTE_COMFYUI"):
    pytest.skip("needs ComfyUI: set HALFBYTE_COMFYUI to its folder", allow_module_level=True)

import tiny_h3
from comfy_server import PACK, Node, Server, WorkflowError, loader, probed, sampled, stock_loader, wait_for, with_lora
from halfbyte import _cli
from tiny_h3 import Case, distance, files, torch

BOUND = 1e-5  # both sides are float32 on the same weights, so only the order of sums differs
EFFECT = 1e-3  # the least by which a feature must change the result, for the bound to say anything about it
NVFP4, DENSE, FAST = "h3-tiny.safetensors", "single.safetensors", "h3-tiny-fast.safetensors"
LORA = "h3-tiny-lora.safetensors"
DEEP, BLOCKS = "deep.safetensors", 6  # enough that streaming saves memory
SIZE = {"width": 96, "height": 64, "length": 22}
ENCODER = Node("ProbeEncoder", width=64)
VAES = {"vae": ENCODER[1], "audio_vae": ENCODER[1]}


def text(prompt="a heron", encoder=ENCODER, **inputs):
    return Node("MiniMaxH3ImageToVideo", clip=encoder, vae=encoder[1], prompt=prompt, **SIZE | inputs)


def pictures(count=1, width=96, height=64):
    return Node("EmptyImage", width=width, height=height, batch_size=count, color=0)


CLIP, DENSE_CLIP = text(), text(encoder=Node("ProbeEncoder", width=tiny_h3.TEXT_WIDTH))
SOUND = Node("EmptyAudio", duration=0.2, sample_rate=32000, channels=2)
OURS, STOCK = loader(NVFP4, "w4a16"), stock_loader(NVFP4)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    base = tmp_path_factory.mktemp("comfyui")
    flags = ("--cpu", "--cache-lru", "500", "--preview-method", "latent2rgb")
    with Server(Path(os.environ["HALFBYTE_COMFYUI"]), base, *flags) as running:
        for name, folder in {NVFP4: "diffusion_models", FAST: "diffusion_models", LORA: "loras"}.items():
            _cli.main(["synth", Path(name).stem, "-o", str(base / "models" / folder / name), "--layers", "2"])
        _cli.main(["synth", "h3-tiny", "-o", str(base / "models/diffusion_models" / DEEP), "--layers", str(BLOCKS)])
        tiny_h3.save_as(tiny_h3.make_model(), "single", base / "models" / "diffusion_models")
        yield running


def latents_in(report):
    streams = files.load_file(report["latents"])
    return streams["video"], streams["audio"]


def error(server, ours, theirs):
    """Of the video or of the audio, whichever is larger."""
    return max(map(distance, latents_in(server.run(ours)), latents_in(server.run(theirs))))


def save_lora(server, name, tensors):
    tiny_h3.save(
        {f"diffusion_model.{key}": value for key, value in tensors.items()}, server.base / "models/loras" / name
    )
    return name


def choices_of(server, kind, name):
    return server.ask(f"/object_info/{kind}")[kind]["input"]["required"][name][0]


def guided(model):
    clip = CLIP
    for frame, inputs in [
        (3, {"image": pictures()}),
        (11, {"image": pictures(5), "audio": SOUND}),
        (-9, {"audio": SOUND}),
    ]:
        clip = Node("MiniMaxH3AddGuide", positive=clip, latent=CLIP[1], frame_idx=frame, **VAES, **inputs)
    return sampled(model, CLIP, positive=clip)


def referring(values="{}"):
    inputs = {
        "ref_images.ref_image_0": pictures(1, 64, 64),
        "ref_videos.ref_video_0": pictures(5, 32, 64),
        "ref_video_audios.ref_video_audio_0": SOUND,
        "ref_audios.ref_audio_0": SOUND,
    }
    clip = Node(
        "MiniMaxH3ReferenceToVideo", clip=ENCODER, prompt="a heron", ref_image_size="match", **VAES, **SIZE, **inputs
    )
    guide = Node("MiniMaxH3AddGuide", positive=clip, latent=clip[1], frame_idx=5, image=pictures(), **VAES)
    return Node("ProbeSet", conditioning=guide, values=values)


def masked(model):
    kept, free = (Node("SolidMask", value=value, width=side, height=side) for value, side in [(0, 64), (1, 30)])
    mask = Node("MaskComposite", destination=kept, source=free, x=10, y=20, operation="add")
    return sampled(
        model, CLIP, seed=2, latent_image=Node("SetLatentNoiseMask", samples=sampled(STOCK, CLIP), mask=mask)
    )


NOISIER = json.dumps({"minimax_visual_cond_noise_aug": 0.3, "minimax_audio_cond_noise_aug": 0.6})
SKIPPED = {
    "double_layers": "0",
    "single_layers": "7, 8, 9",
    "scale": 3.0,
    "start_percent": 0.0,
    "end_percent": 1.0,
    "rescaling_scale": 0.0,
}
FEATURES = {
    "cfg": lambda model: sampled(model, CLIP, cfg=3.0, negative=text("blur")),
    "cfg with prompts of one length": lambda model: sampled(model, CLIP, cfg=3.0, negative=text("a crane")),
    "shift": lambda model: sampled(Node("MiniMaxH3SigmaShift", model=model, shift_video=5, shift_audio=2), CLIP),
    "keyframes": lambda model: sampled(model, text(first_frame=pictures(), last_frame=pictures())),
    "guides": guided,
    "references": lambda model: sampled(model, CLIP, positive=referring()),
    "noisier references": lambda model: sampled(model, CLIP, positive=referring(NOISIER)),
    "mask": masked,
    "half denoised": lambda model: sampled(model, CLIP, denoise=0.5, latent_image=sampled(STOCK, CLIP)),
    "a ControlNet's patch": lambda model: sampled(probed(model, "control"), CLIP, positive=referring()),
    "skip layer guidance": lambda model: sampled(Node("SkipLayerGuidanceDiT", model=model, **SKIPPED), CLIP),
    "a block on other rows": lambda model: sampled(probed(model, "blend"), CLIP),
}


@pytest.mark.parametrize("feature", FEATURES)
def test_a_workflow_gives_the_stock_model_s_latents(server, feature):
    assert error(server, FEATURES[feature](OURS), FEATURES[feature](STOCK)) <= BOUND
    assert error(server, FEATURES[feature](STOCK), sampled(STOCK, CLIP)) > EFFECT


def test_the_full_model_runs_with_odd_sides_and_a_controlnet_s_patch(server):
    odd = Node("EmptyMiniMaxH3LatentAV", width=80, height=48, length=5)
    runs = [probed(model, "control") for model in (loader(DENSE, "w4a16"), stock_loader(DENSE))]
    assert error(server, *(sampled(model, DENSE_CLIP, latent_image=odd) for model in runs)) <= BOUND


@pytest.mark.parametrize("setting", ["sampler_name", "scheduler"])
def test_every_stock_sampler_and_scheduler_agrees(server, setting):
    small = text(encoder=DENSE_CLIP.inputs["clip"], width=32, height=32, length=5)
    errors = {
        name: error(
            server,
            *(sampled(model, small, **{setting: name}) for model in (loader(DENSE, "w4a16"), stock_loader(DENSE))),
        )
        for name in choices_of(server, "KSampler", setting)
    }
    assert {name: value for name, value in errors.items() if not value <= BOUND} == {}


def test_easycache_skips_the_same_steps(server):
    def cached(model):
        model = Node("EasyCache", model=model, reuse_threshold=0.5, start_percent=0.15, end_percent=0.95, verbose=False)
        return sampled(model, CLIP, steps=12)

    assert error(server, cached(OURS), cached(STOCK)) <= BOUND
    assert error(server, cached(OURS), sampled(OURS, CLIP, steps=12)) > EFFECT


def test_the_stock_lora_loader_gives_the_bypass_loader_s_latents_and_a_receipt(server):
    for strength in (0.7, -0.3):
        theirs = sampled(with_lora(STOCK, LORA, strength, "LoraLoaderBypassModelOnly"), CLIP)
        assert error(server, sampled(with_lora(OURS, LORA, strength), CLIP), theirs) <= BOUND
        assert error(server, theirs, sampled(STOCK, CLIP)) > EFFECT
        assert (
            f"{strength}: bound the 16 tensors that ComfyUI recognised; 8 layers of rank 64 and scale 1" in server.log()
        )
    assert error(server, sampled(OURS, CLIP, seed=3), sampled(STOCK, CLIP, seed=3)) <= BOUND


def test_stacked_patches_of_every_kind_give_what_merging_into_dense_weights_does(server):
    torch.manual_seed(0)
    hidden, ffn = tiny_h3.HIDDEN, tiny_h3.FFN
    shapes = {
        "blocks.0.attn.qkv_proj.lora_down.weight": (4, hidden),
        "blocks.0.attn.qkv_proj.lora_up.weight": (768, 4),
        "blocks.1.adaln_proj.linear.lora_A.weight": (2, tiny_h3.TIME_WIDTH),
        "blocks.1.adaln_proj.linear.lora_B.weight": (18 * hidden, 2),
        "blocks.0.mlp.fc1.lokr_w1": (4, 2),
        "blocks.0.mlp.fc1.lokr_w2_a": (ffn // 2, 3),
        "blocks.0.mlp.fc1.lokr_w2_b": (3, hidden // 2),
        "token_refiner.blocks.0.mlp.fc2.diff": (hidden, ffn),
        "blocks.1.norm2.diff": (hidden,),
        "video_patch_proj.diff_b": (hidden,),
    }
    alphas = {"blocks.0.attn.qkv_proj.alpha": torch.tensor(2.0), "blocks.0.mlp.fc1.alpha": torch.tensor(9.0)}
    name = save_lora(
        server, "mixed.safetensors", {key: torch.randn(shape) / 8 for key, shape in shapes.items()} | alphas
    )

    def patched(model):
        return sampled(
            probed(with_lora(with_lora(with_lora(model, name, 0.5), name, 0.5), name, -0.2), "thirds"), DENSE_CLIP
        )

    assert error(server, patched(loader(DENSE, "w4a16")), patched(stock_loader(DENSE))) <= BOUND
    assert error(server, patched(stock_loader(DENSE)), sampled(stock_loader(DENSE), DENSE_CLIP)) > EFFECT


def test_each_lora_loader_has_one_receipt_under_its_number(server):
    shapes = {"mlp.fc2.lora_A.weight": (2, 512), "mlp.fc2.lora_B.weight": (256, 2), "norm1.diff": (256,)}
    name = save_lora(server, "both.safetensors", {f"blocks.1.{key}": torch.ones(size) for key, size in shapes.items()})
    server.run(sampled(with_lora(with_lora(OURS, name, 0.11), LORA, 0.12), CLIP))
    assert "LoRA 1 runs as a side branch at strength 0.11: bound the 3 tensors" in server.log()
    assert "LoRA 2 runs as a side branch at strength 0.12: bound the 16 tensors" in server.log()


def test_a_lora_of_the_full_model_s_adaln_runs_on_a_pruned_one_beside_it(server):
    folder = server.base / "models/diffusion_models"
    pruned = tiny_h3.save_as(tiny_h3.make_model(), "pruned", folder).name
    shapes = {"lora_A.weight": (2, tiny_h3.TIME_WIDTH), "lora_B.weight": (18 * tiny_h3.HIDDEN, 2)}
    tensors = {f"blocks.0.adaln_proj.linear.{key}": torch.randn(shape) / 4 for key, shape in shapes.items()}
    name = save_lora(server, "adaln.safetensors", tensors)
    ours, theirs = (
        sampled(with_lora(model, name, 1.0), DENSE_CLIP) for model in (loader(pruned, "w4a16"), stock_loader(DENSE))
    )
    assert error(server, ours, theirs) <= BOUND
    assert error(server, theirs, sampled(stock_loader(DENSE), DENSE_CLIP)) > EFFECT
    assert f"time grid is from {folder / DENSE}" in server.log()


def one_call(server, model, inputs, folder, next_sigma=0.5):
    """clean - noise at a sigma of 0.8."""
    file = str(tiny_h3.save(inputs, folder / "call.safetensors"))
    report = server.run(Node("ProbeCall", model=model, file=file, sigma=0.8, next_sigma=next_sigma))
    return -tiny_h3.joined(*latents_in(report))


@pytest.mark.parametrize(
    ("model", "sparsity"),
    [
        (loader(FAST, "w4a16"), 0.8),
        (loader(FAST, "w4a16", sparse="vsa", vsa_sparsity=0.3), 0.3),
        (
            probed(
                Node("ModelAttentionBackend", model=loader(FAST, "w4a16"), attention="pytorch attention"), "vsa node"
            ),
            0.6,
        ),
    ],
)
def test_fasth3_gives_the_engine_s_vsa(server, command, tmp_path, model, sparsity):
    """ComfyUI 0.33 has no VSA. test_fast_h3.py holds the engine's to its formula."""
    case = Case(size=(5, 10, 20))
    case.inputs["text"] = torch.randn(1, 6, 64)
    expected = case.our_velocity(
        command, tmp_path, server.base / "models/diffusion_models" / FAST, vsa_sparsity=sparsity
    )
    assert distance(one_call(server, model, case.inputs, tmp_path), expected) <= BOUND


@pytest.mark.parametrize(
    ("model", "steps"), [(loader(NVFP4, sparse="sol"), [0, 1, 2, 3]), (probed(loader(NVFP4), "sol node"), [0, 0, 4, 4])]
)
def test_sol_s_dense_steps_are_the_engine_s_or_the_sparse_node_s(server, model, steps):
    """The sigmas are 1, 0.97, 0.92 and 0.8. Sol itself needs more tokens than a test can take."""
    assert server.run(sampled(probed(model, "watch_steps"), CLIP))["steps"] == steps
    assert "Sol starts at 12288 tokens" in server.log()


def test_a_lora_brings_fasth3_s_gates_and_pdd_s_heads(server, command, tmp_path):
    """Nor has it these."""
    torch.manual_seed(0)
    tensors = {f"blocks.{index}.attn.to_gate_compress.set_weight": torch.randn(256, 128) / 8 for index in range(2)}
    for layer, rows in [("final_layer.video_out", 8 * 96), ("final_layer.audio_out", 8 * 32)]:
        for name, shape in [(layer, [rows, tiny_h3.HIDDEN]), (f"{layer}.bias", [rows])]:
            factors = {"lora_up": torch.randn(rows, 2) / 8, "lora_down": torch.randn(2, [*shape, 1][1]) / 8}
            tensors |= {f"{name}.{key}.weight": factor for key, factor in factors.items()}
            tensors[f"{name}.reshape_weight"] = torch.tensor(shape)
    name, case, models = save_lora(server, "distilled.safetensors", tensors), Case(), server.base / "models"
    options = {"loras": [{"file": str(models / "loras" / name)}], "vsa_sparsity": 0.8, "next_sigma": 0.1}
    expected = case.our_velocity(command, tmp_path, models / "diffusion_models" / DENSE, **options)
    model = with_lora(loader(DENSE, "w4a16"), name, 1.0)
    assert distance(one_call(server, model, case.inputs, tmp_path, next_sigma=0.1), expected) <= BOUND


def test_masks_that_reach_the_model_give_diffusers_result_with_timesteps_by_token(server, tmp_path):
    """ComfyUI 0.33 keeps masks in the sampler. Later versions pass them on."""
    case, theirs = Case(), tiny_h3.make_model()
    torch.manual_seed(0)
    by_token = (torch.rand(1, 1, 7, 2, 3) * 1.5 - 0.25).clamp(0, 1), torch.rand(1, 1, 2, 5).round(decimals=1)
    video_mask = torch.kron(by_token[0], torch.tensor([[0.0, 1], [0.5, 0]]))  # a token takes its patch's largest
    masks = {"denoise_mask": video_mask, "audio_denoise_mask": by_token[1]}
    ours = one_call(server, loader(DENSE, "w4a16"), case.inputs | masks, tmp_path)

    def with_masks(_, args):
        times = [
            torch.full((6,), 0.2),
            1 - 0.5 * by_token[1].flatten(),
            (1 - 0.8 * by_token[0].flatten()).clamp(max=0.999),
        ]
        return (*args[:3], *torch.cat(times).unique(return_inverse=True), *args[5:])

    theirs.register_forward_pre_hook(with_masks)
    assert distance(ours, case.their_velocity(theirs)) <= BOUND


def hooked(model):
    hooks = Node("CreateHookLoraModelOnly", lora_name=LORA, strength_model=1.0)
    return Node("ConditioningSetProperties", cond_NEW=model, strength=1.0, set_cond_area="default", hooks=hooks)


@pytest.mark.parametrize(
    ("workflow", "words"),
    [
        (sampled(with_lora(OURS, LORA, 1.0, "LoraLoaderBypassModelOnly"), CLIP), "bypass_lora.*ordinary LoRA loader"),
        (sampled(OURS, CLIP, positive=hooked(CLIP)), r"hook LoRA of diffusion_model\.blocks"),
        (
            sampled(Node("ModelMergeSimple", model1=loader(DENSE), model2=stock_loader(DENSE), ratio=0.5), CLIP),
            "a merge of two models",
        ),
        (sampled(Node("ModelMergeSimple", model1=STOCK, model2=OURS, ratio=0.5), CLIP), "cannot be merged"),
        (sampled(Node("ModelComputeDtype", model=OURS, dtype="fp16"), CLIP), "compute dtype of torch.float16"),
        (sampled(probed(OURS, "attention"), CLIP), "attention patch foreign_attention of .*probe_nodes"),
        (sampled(probed(OURS, "rope"), CLIP), "other_rope of .* block 1's rope_freqs"),
        (sampled(probed(OURS, "attn1"), CLIP), "foreign_attention of .* attn1_patch"),
        (sampled(probed(OURS, "object"), CLIP), r"replacement of diffusion_model\.blocks\.1\.mlp\.forward"),
        (sampled(probed(OURS, "weight wrapper"), CLIP), r"wrapper of the weight .*fc1\.weight"),
        (sampled(probed(OURS, "keyword"), CLIP), "with unheard_of"),
        (sampled(loader(NVFP4, sparse="vsa"), CLIP), "needs FastH3's gates"),
        (sampled(OURS, text(first_frame=pictures()), latent_image=text(width=64)[1]), "clip's width and height"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(server, workflow, words):
    with pytest.raises(WorkflowError, match=words):
        server.run(workflow)


def test_a_refused_lora_leaves_the_model_usable(server):
    layer = "blocks.0.mlp.fc2"
    shapes = {"lora_up.weight": (256, 2), "lora_down.weight": (2, 512), "dora_scale": (256, 1)}
    name = save_lora(server, "dora.safetensors", {f"{layer}.{key}": torch.ones(shape) for key, shape in shapes.items()})
    with pytest.raises(WorkflowError, match=rf"{layer}\.dora_scale belongs to a DoRA"):
        server.run(sampled(with_lora(with_lora(OURS, LORA, 1.0), name, 1.0), CLIP))
    name = save_lora(server, "other.safetensors", {"transformer_blocks.0.norm1.diff": torch.ones(256)})
    with pytest.raises(WorkflowError, match="recognised no key of this LoRA"):
        server.run(sampled(with_lora(OURS, name, 1.0), CLIP))
    assert error(server, sampled(OURS, CLIP, seed=4), sampled(STOCK, CLIP, seed=4)) <= BOUND


@pytest.mark.parametrize("put", [shutil.copyfile, os.replace], ids=["overwritten", "replaced"])
def test_a_model_s_file_that_has_changed_is_loaded_again(server, put):
    folder, name = server.base / "models/diffusion_models", f"{put.__name__}.safetensors"
    shutil.copyfile(folder / NVFP4, folder / name)
    server.run(sampled(loader(name, "w4a16"), CLIP))
    put(shutil.copyfile(folder / DEEP, folder / "download"), folder / name)
    assert error(server, *(sampled(loader(one, "w4a16"), CLIP, seed=7) for one in (name, DEEP))) == 0


def test_previews_are_the_stock_model_s(server):
    import aiohttp

    async def previews(model):
        async with aiohttp.ClientSession() as session, session.ws_connect(f"{server.url}/ws?clientId=test") as socket:
            server.submit(sampled(model, CLIP, seed=5), client="test")
            found = []
            async for message in socket:
                if message.type == aiohttp.WSMsgType.BINARY:
                    found.append(np.asarray(Image.open(io.BytesIO(message.data[8:])), dtype=float))
                elif message.json()["type"] in ("execution_success", "execution_error"):
                    break
            return found

    ours, theirs = (asyncio.run(previews(model)) for model in (OURS, STOCK))
    assert len(ours) >= 2  # ComfyUI drops those that follow too soon
    assert np.abs(ours[-1] - theirs[-1]).mean() <= 0.5  # of 255: a pixel may round the other way before JPEG


def test_an_interrupt_stops_a_step_between_blocks(server):
    number = server.submit(sampled(probed(OURS, "wait_for_interrupt"), CLIP))
    wait_for(lambda: "waiting for an interrupt" in server.log(), "the first block did not run", 60)
    server.ask("/interrupt", {})
    with pytest.raises(WorkflowError, match="execution_interrupted"):
        server.result(number)
    after = server.run(Node("ProbeReport", model=OURS))
    assert "ran_on" not in after
    assert after["held_bytes"] <= after["loaded"]
    assert error(server, sampled(OURS, CLIP, seed=6), sampled(STOCK, CLIP, seed=6)) <= BOUND


def test_the_memory_manager_can_shrink_and_unload_the_model(server):
    model = loader(DEEP, "w4a16")
    squeezed = server.run(sampled(probed(model, "squeeze"), CLIP))
    assert 0 < squeezed["during"]["placed_weight_bytes"] <= 0.75 * squeezed["before"]

    whole = server.run(Node("ProbeReport", model=model, latent=sampled(model, CLIP)))
    assert whole["resident_blocks"] == BLOCKS
    assert 0.95 * whole["size"] <= whole["held_bytes"] <= whole["loaded"] == whole["size"]
    server.ask("/free", {"unload_models": True})
    wait_for(lambda: server.run(Node("ProbeReport", model=model))["held_bytes"] == 0, "the weights stayed", 30)
    assert server.run(Node("ProbeReport", model=model))["loaded"] == 0

    for other in (squeezed, server.run(sampled(probed(model, "timer"), CLIP))):
        assert all(map(torch.equal, latents_in(other), latents_in(whole)))


def test_a_loaded_model_streams_every_block_under_a_budget_of_nothing(server):
    during = server.run(sampled(probed(loader(DEEP, "w4a16"), "starve"), CLIP))["during"]
    assert during["placed_weight_bytes"] == during["least_weight_bytes"] < during["weight_bytes"]


def test_the_reserve_covers_a_run_and_grows_with_its_references(server):
    large = text(first_frame=pictures(), last_frame=pictures(), width=1280, height=768, length=5)
    reports = [
        server.run(sampled(probed(OURS, "watch_reserve"), large, steps=1, positive=clip, negative=clip))
        for clip in (CLIP, large)
    ]
    assert reports[0]["reserve"] < reports[1]["reserve"]
    for report in reports:
        assert report["during"]["held_bytes"] - report["during"]["placed_weight_bytes"] <= report["reserve"]


def test_changing_a_lora_reloads_no_weights(server):
    model = probed(loader(DEEP, "w4a8"), "watch_loads")
    runs = [model, with_lora(model, LORA, 0.5), with_lora(model, LORA, 0.6), model]
    reports = [server.run(sampled(run, CLIP, seed=seed)) for seed, run in enumerate(runs)]
    assert [report["resident_before_load"] for report in reports] == [[0], [BLOCKS], [BLOCKS], [BLOCKS]]


@pytest.mark.parametrize("path", sorted((PACK / "example_workflows").glob("*.json")), ids=lambda path: path.stem)
def test_an_example_fits_comfyui_s_nodes_and_samples(server, path):
    assert path.stem in server.ask("/workflow_templates")["halfbyte"]
    workflow, nodes = json.loads(path.read_text()), {}
    sources = {link: (source, slot) for link, source, slot, *_ in workflow["links"]}
    for drawn in workflow["nodes"]:
        kind = drawn["type"]
        declared = server.ask(f"/object_info/{kind}")[kind]
        assert [output["type"] for output in drawn["outputs"]] == declared["output"]
        inputs = {one["name"]: nodes[sources[one["link"]][0]][sources[one["link"]][1]] for one in drawn["inputs"]}
        widgets = [name for name in declared["input_order"]["required"] if name not in inputs]
        assert len(widgets) <= len(drawn["widgets_values"])
        inputs |= dict(zip(widgets, drawn["widgets_values"], strict=False))
        smaller = {"unet_name": FAST if "fasth3" in inputs.get("unet_name", "") else NVFP4, "lora_name": LORA, **SIZE}
        stand_ins = {"CLIPLoader": [ENCODER], "VAELoader": [ENCODER[1]], "LoadImage": [pictures()]}
        inputs |= {name: value for name, value in smaller.items() if name in inputs}
        nodes[drawn["id"]] = stand_ins.get(kind) or Node(kind, **inputs)
        if kind == "SamplerCustomAdvanced":
            sampler = nodes[drawn["id"]]
    assert all(stream.isfinite().all() and stream.std() > 0.1 for stream in latents_in(server.run(sampler)))
