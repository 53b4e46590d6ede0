"""H3's video VAE in eager PyTorch, on a file's original keys. A test holds it to diffusers.

The decoder has diffusers' mix of precisions: GEMMs in `dtype`, and the norms and the residual stream in float32.
"""

import math
from collections.abc import Callable, Iterator
from itertools import groupby

import torch
from torch.nn import functional

SIDE, PATCH_FRAMES, HEAD_DIM, EPS = 16, 4, 64, 1e-5
TILE, LEAST_OVERLAP = 16, 4  # in latents
CLIP_FRAMES, CLIP_LATENTS, CHUNK_LATENTS = 17, 5, 7
TIME_STRIDES = (1, 2, 2, 1)  # of the levels that halve the sides
BODY, TAIL = slice(3, 20), slice(23, 28)  # of a chunk's frames
PIXEL_MEAN, PIXEL_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def tile_starts(length: int) -> list[int]:
    steps = [TILE - LEAST_OVERLAP] * max(0, math.ceil((length - TILE) / (TILE - LEAST_OVERLAP)))
    for turn in range(TILE + sum(steps) - length if steps else 0):
        steps[turn % len(steps)] -= 1
    return [sum(steps[:count]) for count in range(len(steps) + 1)]


def fade(before: torch.Tensor, after: torch.Tensor, extent: int, axis: int) -> torch.Tensor:
    """`after`, whose first `extent` positions fade in from the last ones of `before`."""
    share = (torch.arange(extent, device=after.device) / extent).view(-1, *[1] * (after.ndim - 1 - axis))
    start, rest = after.split([extent, after.shape[axis] - extent], axis)
    return torch.cat([torch.lerp(before.narrow(axis, -extent, extent), start, share.to(after)), rest], axis)


def in_tiles(
    network: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor, batch: int, side_in: int, side_out: int
) -> torch.Tensor:
    """`network` on tiles of [t, height, width, channels]. The sides are those of a latent before and after it."""
    height, width = x.shape[1] // side_in, x.shape[2] // side_in
    tops, lefts = tile_starts(height), tile_starts(width)

    def tile_of(whole: torch.Tensor, top: int, left: int, side: int) -> torch.Tensor:
        return whole[:, top * side : (top + TILE) * side, left * side : (left + TILE) * side]

    cut = torch.stack([tile_of(x, top, left, side_in) for top in tops for left in lefts])
    raw = torch.cat([network(part) for part in cut.split(batch)]).unflatten(0, (len(tops), len(lefts)))
    joined = raw.new_empty(raw.shape[2], height * side_out, width * side_out, raw.shape[-1])
    for i, top in enumerate(tops):
        for j, left in enumerate(lefts):
            tile = raw[i, j]
            if i > 0:
                tile = fade(raw[i - 1, j], tile, (tops[i - 1] + TILE - top) * side_out, 1)
            if j > 0:
                tile = fade(raw[i, j - 1], tile, (lefts[j - 1] + TILE - left) * side_out, 2)
            tile_of(joined, top, left, side_out).copy_(tile)
    return joined


class TorchDecoder:
    def __init__(self, tensors: dict[str, torch.Tensor], dtype: torch.dtype) -> None:
        self.dtype = dtype
        wide = ("norm", "scale", "latents_")
        self.weights = {
            name.removeprefix("decoder."): tensor.to(torch.float32 if any(word in name for word in wide) else dtype)
            for name, tensor in tensors.items()
            if not name.startswith("encoder.")
        }
        self.blocks = sum(name.endswith("scale1") for name in tensors)

    def linear(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return functional.linear(x, self.weights[f"{name}.weight"].flatten(1), self.weights[f"{name}.bias"])

    def norm(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x.float(), x.shape[-1:], self.weights[f"{name}.weight"], EPS).to(self.dtype)

    def rotation(self, size: torch.Size, extra_rows: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        places = torch.cartesian_prod(*[(2 * torch.arange(n, device=device) + 1) / n - 1 for n in size])
        angles = 2 * math.pi * places[..., None] * 100 ** -(torch.arange(8, device=device) / 8)
        angles = functional.pad(angles.flatten(1), (0, 0, 0, extra_rows))[:, None]
        return angles.cos().to(self.dtype), angles.sin().to(self.dtype)

    def attend(self, block: str, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        def place(heads: torch.Tensor) -> torch.Tensor:
            a, b, rest = functional.rms_norm(heads, (HEAD_DIM,), eps=EPS).split([24, 24, 16], -1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)

        q, k, v = self.linear(f"{block}.attn.to_qkv", x).unflatten(-1, (-1, 3, HEAD_DIM)).unbind(-2)
        mixed = functional.scaled_dot_product_attention(*[part.transpose(1, 2) for part in (place(q), place(k), v)])
        return self.linear(f"{block}.attn.to_out", mixed.transpose(1, 2).flatten(2))

    def tiles(self, latents: torch.Tensor) -> torch.Tensor:
        """[tiles, t, h, w, channels] to [tiles, frames, height, width, 3]."""
        count, size = len(latents), latents.shape[1:4]
        x = self.linear("x_embedder", self.linear("post_quant_conv", latents.flatten(1, 3).to(self.dtype)))
        suffix = functional.pad(self.weights["register_tokens"], (0, 0, 0, 1))
        x = torch.cat([x, suffix.expand(count, -1, -1)], 1)
        cos, sin = self.rotation(size, suffix.shape[1], x.device)
        for block in (f"transformer_blocks.{index}" for index in range(self.blocks)):
            x = x + self.attend(block, self.norm(f"{block}.norm1", x), cos, sin) * self.weights[f"{block}.scale1"]
            gate, value = self.linear(f"{block}.ff.w1", self.norm(f"{block}.norm2", x)).chunk(2, -1)
            x = x + self.linear(f"{block}.ff.w2", functional.silu(gate) * value) * self.weights[f"{block}.scale2"]
        x = functional.layer_norm(x, x.shape[-1:], self.weights["norm_out.weight"], self.weights["norm_out.bias"], EPS)
        patches = self.linear("proj_out", x.to(self.dtype))[:, : size.numel()]
        patches = patches.view(count, *size, 3, PATCH_FRAMES, SIDE, SIDE).permute(0, 1, 5, 2, 6, 3, 7, 4)
        return patches.reshape(count, size[0] * PATCH_FRAMES, size[1] * SIDE, size[2] * SIDE, 3)

    @torch.inference_mode()
    def decode(self, latents: torch.Tensor, batch: int = 1) -> Iterator[torch.Tensor]:
        """Runs of float32 frames in [0, 1] from normalised [channels, 5n + 2, h, w], `batch` tiles at a time."""
        z = latents.permute(1, 2, 3, 0) * self.weights["latents_std"] + self.weights["latents_mean"]
        mean, deviation = z.new_tensor(PIXEL_MEAN), z.new_tensor(PIXEL_DEVIATION)
        tail = None
        for first in range(0, len(z) - CHUNK_LATENTS + 1, CLIP_LATENTS):
            frames = in_tiles(self.tiles, z[first : first + CHUNK_LATENTS], batch, 1, SIDE)
            body = frames[BODY] if tail is None else fade(tail, frames[BODY], len(tail), 0)
            tail = frames[TAIL]
            yield (body * deviation + mean).clamp(0, 1)
        yield (tail * deviation + mean).clamp(0, 1)


class TorchEncoder:
    def __init__(self, tensors: dict[str, torch.Tensor], dtype: torch.dtype) -> None:
        self.dtype = dtype
        kept = {name: tensor for name, tensor in tensors.items() if name.startswith(("encoder.", "quant_conv."))}
        self.weights = {name.removeprefix("encoder."): tensor.to(dtype) for name, tensor in kept.items()}
        self.blocks = sorted(name.removesuffix(".conv1.weight") for name in self.weights if ".conv1.weight" in name)

    def convolve(self, name: str, x: torch.Tensor, stride: tuple[int, int, int] = (1, 1, 1)) -> torch.Tensor:
        weight = self.weights[f"{name}.weight"]
        if weight.shape[-1] > 1:
            x = functional.pad(x, (2 - stride[2], 1, 2 - stride[1], 1, 0, 0), mode="reflect")
            if x.shape[2] == 1:
                weight = weight[:, :, -1:]
            else:
                x = functional.pad(x, (0, 0, 0, 0, 2, 0))
        return functional.conv3d(x, weight, self.weights[f"{name}.bias"], stride)

    def activate(self, name: str, x: torch.Tensor) -> torch.Tensor:
        gain, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        frames = functional.group_norm(x.transpose(1, 2).flatten(0, 1), 32, gain, bias, 1e-6)
        return functional.silu(frames).unflatten(0, (len(x), -1)).transpose(1, 2)

    def tiles(self, pixels: torch.Tensor) -> torch.Tensor:
        """[tiles, frames, height, width, 3] to [tiles, t, h, w, moments]."""
        x = self.convolve("conv_in", pixels.permute(0, 4, 1, 2, 3).to(self.dtype))
        for level, blocks in groupby(self.blocks, lambda block: int(block.split(".")[1])):
            for block in blocks:
                h = self.convolve(f"{block}.conv1", self.activate(f"{block}.norm1", x))
                h = self.convolve(f"{block}.conv2", self.activate(f"{block}.norm2", h))
                x = h + (x if x.shape == h.shape else self.convolve(f"{block}.nin_shortcut", x))
            if level < len(TIME_STRIDES):
                x = self.convolve(f"down.{level}.downsample.conv", x, (TIME_STRIDES[level], 2, 2))
        return self.convolve("quant_conv", self.convolve("conv_out", self.activate("norm_out", x))).movedim(1, -1)

    @torch.inference_mode()
    def moments(self, frames: torch.Tensor, batch: int = 1) -> torch.Tensor:
        """[moments, t, h, w] from uint8 [1 or 17n + 5, height, width, 3]."""
        mean, deviation = (torch.tensor(values, device=frames.device) for values in (PIXEL_MEAN, PIXEL_DEVIATION))
        if len(frames) > 1:
            frames = torch.cat([frames, frames[-1:].expand(-len(frames) % CLIP_FRAMES, -1, -1, -1)])
        clips = [(clip / 255 - mean) / deviation for clip in frames.split(CLIP_FRAMES)]
        joined = torch.cat([in_tiles(self.tiles, clip, batch, SIDE, 1) for clip in clips])
        return (joined if len(frames) == 1 else joined[:-3]).movedim(-1, 0).float()
