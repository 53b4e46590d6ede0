"""H3's VAEs at their real sizes, with the video VAE beside the same one in eager PyTorch.

    python benchmarks/gpu_vae.py FOLDER

FOLDER gets synthetic VAEs, 5.8 GB, unless it has video.safetensors and audio.safetensors in ComfyUI's layout. Both
decoders go from latents to 8-bit frames on the host. PSNR is that of float frames against PyTorch in float32.
"""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path

import torch
from checks import relative_error, require
from gpu_common import print_gpu, seconds_per_call
from safetensors.torch import load_file
from vae_torch import TorchDecoder, TorchEncoder

from halfbyte import _core
from halfbyte_testing import Vaes, synth_vaes

CHECKED_SIZE = (24, 7, 16, 28)  # one chunk of two tiles


def psnr(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return -10 * math.log10(float((actual.to(expected) - expected).square().mean()))


def to_bytes(runs: Iterator[torch.Tensor]) -> None:
    for frames in runs:
        (255 * frames).round().byte().cpu()


def time_first_calls(ours: Vaes, video: str, audio: str, latents: torch.Tensor, frames: int) -> None:
    """Each with the loading of its weights, from the page cache."""
    free = torch.cuda.mem_get_info()[0]
    first = seconds_per_call(lambda: (ours.open_decoder(video), ours.decode_video(latents, lambda *_: None)))
    print(f"video, load and decode: {first:.2f} s, {(free - torch.cuda.mem_get_info()[0]) / 1e9:.1f} GB on the GPU")
    sound = torch.randn(2, 32, round(frames * 40 / 24))
    print(f"audio, load and decode: {seconds_per_call(lambda: ours.decode_audio(audio, sound)):.2f} s")
    waveform = 0.1 * torch.randn(2, 800 * sound.shape[2])
    print(f"audio, load and encode: {seconds_per_call(lambda: ours.encode_audio(audio, waveform)):.2f} s")


def time_encoder(ours: Vaes, video: str, tensors: dict[str, torch.Tensor], shape: tuple[int, ...]) -> None:
    """Ours includes loading its weights, and PyTorch's does not. cuDNN convolves float32 in TF32 by default."""
    frames = torch.randint(256, (*shape, 3), dtype=torch.uint8)
    corner = frames[:22, :256, :448].contiguous()
    exact = torch.from_numpy(ours.encode_video(video, corner, in_f32=True))
    error = relative_error(torch.from_numpy(ours.encode_video(video, corner)), exact)
    require(error, 1e-2, "the video encoder")
    own = seconds_per_call(lambda: ours.encode_video(video, frames))
    print(f"encode {shape}: {own:.2f} s, {error:.2%} from float32")
    batch = 16 if len(frames) == 1 else 2
    for dtype in (torch.float32, torch.float16):
        peer = TorchEncoder(tensors, dtype)
        error = relative_error(peer.moments(corner.cuda(), batch).cpu(), exact)
        theirs = seconds_per_call(lambda peer=peer: peer.moments(frames.cuda(), batch).cpu())
        print(f"  PyTorch {dtype}: {theirs:.2f} s, {error:.2%}; halfbyte is {theirs / own:.2f}x as fast")


def check(ours: Vaes, peer: TorchDecoder, exact: TorchDecoder) -> None:
    latents = torch.randn(CHECKED_SIZE)
    expected = torch.cat(list(exact.decode(latents.cuda())))
    runs: list[torch.Tensor] = []
    ours.decode_video(latents, lambda _, frames: runs.append(torch.from_numpy(frames)), as_floats=True)
    require(relative_error(torch.cat(runs), expected), 1e-2, "the video decoder")
    print(
        f"PSNR: halfbyte {psnr(torch.cat(runs), expected):.1f} dB,",
        f"PyTorch fp16 {psnr(torch.cat(list(peer.decode(latents.cuda()))), expected):.1f} dB,",
        f"rounding to 8 bits {psnr((255 * expected).round() / 255, expected):.1f} dB",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--width", type=int, default=1344)
    parser.add_argument("--height", type=int, default=768)
    parser.add_argument("--frames", type=int, default=124, help="17n + 5")
    parser.add_argument("--kernels", default="best")
    parser.add_argument("--peer-batches", type=int, nargs="*", default=[1, 14], help="diffusers takes 1 tile at a time")
    parser.add_argument("--encoded-frames", type=int, nargs="*", default=[1, 124], help="1 is a reference picture")
    args = parser.parse_args()
    video, audio = (str(args.folder / f"{part}.safetensors") for part in ("video", "audio"))
    if not Path(video).exists():
        args.folder.mkdir(parents=True, exist_ok=True)
        synth_vaes(video, audio)
    print_gpu()
    torch.manual_seed(0)
    latents = torch.randn(24, args.frames // 17 * 5 + 2, args.height // 16, args.width // 16)
    ours = Vaes(_core.LoadOptions(device="cuda", kernels=args.kernels))
    time_first_calls(ours, video, audio, latents, args.frames)

    tensors = load_file(video, device="cuda")
    peer = TorchDecoder(tensors, torch.float16)
    check(ours, peer, TorchDecoder(tensors, torch.float32))
    own = seconds_per_call(lambda: ours.decode_video(latents, lambda *_: None))
    print(f"video, decode: {own:.2f} s with {', '.join(ours.describe_run()['used'])}")
    for batch in args.peer_batches:
        to_bytes(peer.decode(latents[:, :7, :16].cuda() if batch == 1 else latents[:, :7].cuda(), batch))
        theirs = seconds_per_call(lambda batch=batch: to_bytes(peer.decode(latents.cuda(), batch)))
        print(f"PyTorch fp16, {batch} tiles at a time: {theirs:.2f} s; halfbyte is {theirs / own:.2f}x as fast")
    for frames in args.encoded_frames:
        time_encoder(ours, video, tensors, (frames, args.height, args.width) if frames > 1 else (1, 2048, 3648))


if __name__ == "__main__":
    main()
