"""A whole tiny pipeline against diffusers."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import tiny_h3
import tiny_vae
from halfbyte._video import keyframes
from halfbyte._video.tokens import PromptTokenizer
from tiny_h3 import diffusers, distance, files, torch

transformers = pytest.importorskip("transformers", reason="needs the [reference] extra")

PROMPT = "A cat's 12 bells. <d>[English] cafe\u0301!</d>\n\n雨<|cutoff|>"
H3_TOKENS = ["<d>", "</d>", "<|cutoff|>", "<|lyrics_start|>", "<|lyrics_end|>", "<|caption_start|>", "<|caption_end|>"]
QWEN_TOKENS = {0: "<|endoftext|>", 9: "<|vision_start|>", 10: "<|vision_end|>", 12: "<|image_pad|>"}
LAYERS, WIDTH, HEIGHT = 3, 96, 64


def make_tokenizer():
    from tokenizers.pre_tokenizers import ByteLevel

    merges = [("c", "a"), ("ca", "t"), ("Ġ", "cat"), ("<", "d"), ("Ã", "©")]
    words = sorted(ByteLevel.alphabet()) + ["".join(pair) for pair in merges]
    tokenizer = transformers.Qwen2Tokenizer(vocab={word: index for index, word in enumerate(words)}, merges=merges)
    tokenizer.add_tokens([QWEN_TOKENS.get(index, f"<|other_{index}|>") for index in range(26)])
    return tokenizer


def make_text_encoder(tokenizer):
    """With one layer more than runs, since transformers norms the last."""
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    text = {"hidden_size": tiny_h3.TEXT_WIDTH, "intermediate_size": 64, "num_hidden_layers": LAYERS + 1, "head_dim": 16}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 300, "rope_parameters": rope}
    vision = {"depth": 3, "hidden_size": 144, "num_heads": 2, "intermediate_size": 40, "num_position_embeddings": 36}
    vision |= {"deepstack_visual_indexes": [0, 2], "out_hidden_size": tiny_h3.TEXT_WIDTH}
    names = {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>", "image": "<|image_pad|>"}
    ids = {f"{key}_token_id": tokenizer.convert_tokens_to_ids(token) for key, token in names.items()}
    torch.manual_seed(0)
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision, **ids)
    model = transformers.Qwen3VLForConditionalGeneration(config).requires_grad_(False)
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.normal_(0, (1 + ("attn.qkv" in name)) * weight[0].numel() ** -0.5)  # so that attention is sharp
        else:
            weight.normal_(0 if name.endswith("bias") else 1, 0.3)
    return model.eval()


@pytest.fixture(scope="module")
def upstream(tmp_path_factory):
    """diffusers' pipeline, and the folder that its parts are saved in."""
    from diffusers.modular_pipelines.minimax_h3 import MiniMaxH3Blocks
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    folder = tmp_path_factory.mktemp("pipeline")
    tokenizer = make_tokenizer()
    audio = {"encoder_dim": 1, "latent_dim": 32, "latent_channels": 32, "decoder_dim": 16, "num_attention_heads": 1}
    audio |= {"decoder_rates": (5, 4, 5, 8), "decoder_kernel_sizes": (9, 8, 9, 16)}
    video = {"latent_channels": 24, "block_out_channels": (8,) * 6, "layers_per_block": 1, "norm_num_groups": 2}
    parts = {
        "tokenizer": tokenizer,
        "text_encoder": make_text_encoder(tokenizer),
        "transformer": tiny_h3.make_model(),
        "vae": tiny_vae.make_video(**video, decoder_num_attention_heads=2, decoder_attention_head_dim=16),
        "audio_vae": tiny_vae._make(diffusers.AutoencoderKLMiniMaxH3Audio, **audio),
        "scheduler": diffusers.MiniMaxH3Scheduler(shift=7.0),
        "audio_scheduler": diffusers.MiniMaxH3Scheduler(shift=2.0),
    }
    for name, part in parts.items():
        part.save_pretrained(folder / name)
    (folder / "modular_model_index.json").write_text(
        json.dumps({name: ["", "", {"subfolder": name}] for name in parts})
    )
    config = json.loads((folder / "text_encoder/config.json").read_text())
    config["text_config"]["num_hidden_layers"] = LAYERS
    config["text_config"].pop("layer_types", None)
    (folder / "text_encoder/config.json").write_text(json.dumps(config))
    tokenizer.add_tokens(H3_TOKENS)  # after saving: halfbyte must add them by itself

    # The canvas is smaller than this, so the keyframes are enlarged for the vision tower.
    size = {"shortest_edge": 128 * 128, "longest_edge": 2**24}
    pictures = Qwen2VLImageProcessorPil(size=size, patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    pictures.save_pretrained(folder / "processor")
    pad = tokenizer.convert_tokens_to_ids("<|image_pad|>")
    pipeline = MiniMaxH3Blocks().init_pipeline()
    pipeline.update_components(**parts)
    pipeline.processor = SimpleNamespace(  # the real one needs torchvision
        image_processor=pictures, create_mm_token_type_ids=lambda rows: [[int(id_ == pad) for id_ in rows[0]]]
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(pipeline), "min_duration", 0)
        patch.setattr(type(pipeline), "text_encoder_layer", LAYERS)
        yield pipeline, folder


def picture(width, height, seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def trace(command, folder, description, inputs, *flags):
    tiny_h3.save(inputs, folder / "case/inputs.safetensors")
    (folder / "case/case.json").write_text(json.dumps(description, default=str))
    command("trace", folder / "case", "-o", folder / "trace.safetensors", "--json", *flags).json()
    return {name: tensor.clone() for name, tensor in files.load_file(folder / "trace.safetensors").items()}


@pytest.mark.parametrize("ends", ["", "last", "first last"])
def test_prompt_and_keyframes_give_the_frames_and_samples_of_diffusers(upstream, command, tmp_path, device, ends):
    pipeline, folder = upstream
    first, last = (
        picture(*size, 1) if end in ends else None for end, size in {"first": (50, 70), "last": (81, 33)}.items()
    )
    generator = torch.Generator().manual_seed(3)
    inputs = {"video_noise": torch.randn(24, 7, 4, 6), "audio_noise": torch.randn(2, 32, 37)}
    theirs = pipeline(
        prompt=PROMPT,
        **{key: image for key, image in {"image": first, "last_image": last}.items() if image},
        width=WIDTH,
        height=HEIGHT,
        num_frames=20,
        num_inference_steps=3,
        latents=inputs["video_noise"][None],
        audio_latents=inputs["audio_noise"],
        generator=generator,
        output_type="np",
        output=["prompt_embeds", "videos", "audio"],
    )

    generator.manual_seed(3)
    for key, pixels in zip(
        ("first_frame", "last_frame"), keyframes.put_on_canvas(first, last, WIDTH, HEIGHT)[1], strict=True
    ):
        if pixels is not None:
            inputs[key] = torch.from_numpy(pixels)
            draws = torch.randn(1, 24, 1, 4, 6, generator=generator)
            inputs["keyframe_noise"] = torch.cat([inputs.get("keyframe_noise", draws[:0]), draws])
    options = {"prompt": PROMPT, "width": WIDTH, "height": HEIGHT, "frames": 20, "steps": 2, "sampler": "euler"}
    order = ["prompt_embeds", "frames", "waveform"]
    case = {"family": "h3-pipeline", "model": folder, "order": order, "options": options}
    ours = trace(command, tmp_path, case, inputs, "--device", device)
    # Float32 on both sides. A keyframe's latent can also fall on the other side of a float16 rounding.
    for name, expected in zip(order, (theirs["prompt_embeds"], theirs["videos"], theirs["audio"]), strict=True):
        assert distance(ours[name], expected[0]) <= 1e-4, name


def test_the_video_vae_decides_the_pixels_to_a_latent(upstream, command, tmp_path):
    pipeline, folder = upstream
    usual = pipeline.vae
    strides = {"spatial_downsample_factors": (2, 2, 2, 1, 1, 1)}
    keys = ("latent_channels", "block_out_channels", "layers_per_block", "norm_num_groups")
    sizes = {key: usual.config[key] for key in keys}
    finer = tiny_vae.make_video(**sizes, **strides, decoder_num_attention_heads=2, decoder_attention_head_dim=16)
    folder = shutil.copytree(folder, tmp_path / "pipeline")
    finer.save_pretrained(folder / "vae")
    inputs = {"video_noise": torch.randn(24, 7, 4, 6), "audio_noise": torch.randn(2, 32, 37)}
    size = {"prompt": PROMPT, "width": 48, "height": 32}
    noise = {"latents": inputs["video_noise"][None], "audio_latents": inputs["audio_noise"]}
    pipeline.update_components(vae=finer)
    try:
        theirs = pipeline(**size, **noise, num_frames=22, num_inference_steps=2, output_type="np", output="videos")
    finally:
        pipeline.update_components(vae=usual)
    options = size | {"frames": 22, "steps": 1, "sampler": "euler"}
    case = {"family": "h3-pipeline", "model": folder, "order": ["frames"], "options": options}
    assert distance(trace(command, tmp_path, case, inputs)["frames"], theirs[0]) <= 1e-4
    report = command(
        "video",
        folder,
        "--prompt=a",
        "--width=48",
        "--height=32",
        "--frames=5",
        "--steps=1",
        "--no-cache",
        "-o",
        tmp_path / "a.y4m",
        "--json",
    ).json()
    assert report["rows"] == 1 + 2 * 8 + 2 * 2 * 3  # text, audio, and two latent frames of 2 x 3 tokens


def test_a_vocabulary_with_merges_tokenises_as_the_whole_tokenizer_does(upstream, tmp_path):
    pipeline, folder = upstream
    model = json.loads((folder / "tokenizer/tokenizer.json").read_text())["model"]
    (tmp_path / "vocab.json").write_text(json.dumps(model["vocab"]))
    expected = pipeline.tokenizer(PROMPT, add_special_tokens=False)["input_ids"]
    for heading in ("", "#version: 0.2\n"):
        (tmp_path / "merges.txt").write_text(heading + "".join(f"{a} {b}\n" for a, b in model["merges"]))
        assert PromptTokenizer(tmp_path)(PROMPT) == expected
