"""H3's encoders on three pictures and a clip as references, beside PyTorch.

    halfbyte synth h3-pipeline -o models && python benchmarks/gpu_encoders.py models

halfbyte's time is the whole phase of `video`, with all loading. PyTorch's weights are on the GPU beforehand, which
takes 55 GB: transformers' Qwen3-VL with random bf16 weights, and the video VAE. Its audio VAE is left out.
gpu_vae.py checks the VAE's results, and the tests check the text encoder's.
"""

import argparse
from pathlib import Path

import torch
import transformers
from gpu_common import print_gpu, seconds_per_call
from safetensors.torch import load_file
from vae_torch import TorchEncoder

import halfbyte

PATCH = 16
TEXT = {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 50, "head_dim": 128}
TEXT |= {"num_attention_heads": 64, "num_key_value_heads": 8}
VISION = {"depth": 27, "hidden_size": 1152, "num_heads": 16, "intermediate_size": 4304, "out_hidden_size": 5120}


def time_transformers(tokens: int, shapes: list[tuple[int, int]]) -> float:
    """A pair of a clip's frames costs what a picture of that size does."""
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    config = transformers.Qwen3VLConfig(text_config=TEXT | {"rope_parameters": rope}, vision_config=VISION)
    with torch.device("cuda"):
        model = transformers.Qwen3VLModel._from_config(config, dtype=torch.bfloat16).eval()
        grids = torch.tensor([(1, height // PATCH, width // PATCH) for height, width in shapes])
        patches = torch.randn(int(grids.prod(1).sum()), 6 * PATCH**2, dtype=torch.bfloat16)
        rows = torch.randn(1, tokens, TEXT["hidden_size"], dtype=torch.bfloat16)

    @torch.no_grad()
    def run() -> None:
        model.visual(patches, grids)
        model.language_model(inputs_embeds=rows, use_cache=False).last_hidden_state.cpu()

    return min(seconds_per_call(run) for _ in range(2))


def time_vae(path: str, media: list[torch.Tensor], dtype: torch.dtype) -> float:
    peer = TorchEncoder(load_file(path), dtype)
    peer.weights = {name: weight.cuda() for name, weight in peer.weights.items()}
    for frames in media:
        peer.moments(frames[:22, :256, :448].cuda(), 2)
    return seconds_per_call(lambda: [peer.moments(one.cuda(), 16 if len(one) == 1 else 2).cpu() for one in media])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--frames", type=int, default=124, help="17n + 5")
    args = parser.parse_args()
    print_gpu()
    shapes = [(1, 2048, 3648)] * 3 + [(args.frames, 768, 1344)]
    media = [torch.randint(256, (*shape, 3), dtype=torch.uint8) for shape in shapes]
    references = [
        *(one.numpy() for one in media[:3]),
        {"pixels": media[3].numpy(), "waveform": torch.randn(2, 160000) / 9},
    ]
    options = {"references": references, "frames": args.frames}
    pipeline = halfbyte.load(args.model, device="cuda", cache=False)
    clip = pipeline._prepare("<Picture 1> dances as in <Video 1>.", None, options, pipeline._read(options, None))
    own = seconds_per_call(lambda: pipeline._encode([clip], None))
    pipeline.release()
    tokens = len(clip.native.token_ids)
    print(f"halfbyte: {own:.2f} s for {tokens:,} tokens")

    text = time_transformers(tokens, [picture.shape[-3:-1] for picture in clip.native.pictures])
    for dtype in (torch.float32, torch.float16):
        vae = time_vae(pipeline.parts["video_vae"], media, dtype)
        print(f"PyTorch: {text:.2f} s, and {vae:.2f} s for the VAE in {dtype}; halfbyte is {(text + vae) / own:.2f}x")


if __name__ == "__main__":
    main()
